"""Implements the tools `search` and `read`, over local documents or over the user's search service."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import aiohttp
from pydantic import BaseModel, Field, TypeAdapter, validate_call

from orchestrator.config import Columns
from orchestrator.errors import Outage, ToolError, UsageError
from orchestrator.runtime.files import list_visible_files
from orchestrator.runtime.http import describe_http_error, post_json
from orchestrator.tasks.columns import Text, build_column_field, format_row_error
from orchestrator.tasks.escaping import escape_usage_errors
from orchestrator.tasks.layouts import normalize_row
from orchestrator.tasks.passages import (
    WORDS_PER_PASSAGE,
    Documents,
    PassageIndex,
    build_passage_index,
    load_or_build_passage_index,
)
from orchestrator.tasks.protocol import Tools
from orchestrator.tasks.rows import MAX_ROW_CHARS, find_row_files, open_text, read_rows
from orchestrator.tasks.spool import Spool
from orchestrator.types import JsonValue

SEARCH_TOOL_GUIDE = (
    "Tools: search(query, k=3) gives passages, each with its document's id; read(id) gives that whole document. "
)
_TEXT_SUFFIXES = (".txt", ".md")
_ShortText = Annotated[str, Field(max_length=2000)]
_ResultCount = Annotated[int, Field(ge=1, le=20)]


class Document(BaseModel):
    title: Text = ""
    text: Text = build_column_field("text", "contents", "content", "paragraph_text", "passage", "body")


class Corpus:
    """Searches `documents`. Without an `index`, the first search builds one."""

    def __init__(self, documents: Documents, index: PassageIndex | None = None) -> None:
        self._documents = documents
        self._index = index

    @property
    def tools(self) -> Tools:
        return {"search": self.search, "read": self.read}

    @validate_call
    def search(self, query: _ShortText, k: _ResultCount = 3) -> list[dict[str, JsonValue]]:
        if self._index is None:
            self._index = build_passage_index(self._documents)
        results = []
        for document_index, start in self._index.find_top_passages(query, k):
            title, text = self._documents[document_index]
            passage = " ".join(text.split()[start : start + WORDS_PER_PASSAGE])
            results.append({"id": document_index, "title": title, "text": passage})
        return results

    @validate_call
    def read(self, id: int) -> str:
        if not 0 <= id < len(self._documents):
            raise ToolError(f"there is no document {id}")
        return str(self._documents[id][1])


def read_corpus(path: Path) -> Corpus:
    """Load the documents at `path`, whose text stays on disk.

    They are indexed now, because blocking the event loop in the first search would make other cells time out.
    """
    documents = Spool()
    with escape_usage_errors():
        for document in _read_documents(path):
            documents.append((document.title, document.text))
    return Corpus(documents, load_or_build_passage_index(documents))


def _read_documents(path: Path) -> Iterator[Document]:
    """Yield one document for each non-empty text file, and then one for each row of the other files."""
    all_files = list_visible_files(path) if path.is_dir() else find_row_files(path)
    text_files = [file for file in all_files if file.suffix.lower() in _TEXT_SUFFIXES]
    row_files = [file for file in find_row_files(path) if file.suffix.lower() not in _TEXT_SUFFIXES]
    if not text_files and not row_files:
        raise UsageError(f"{path} holds no documents")
    for file in text_files:
        text = _read_text_file(file)
        if text.strip():
            yield Document(title=file.stem, text=text)
    for file in row_files:
        yield from _read_row_documents(file)


def _read_text_file(path: Path) -> str:
    if path.stat().st_size > MAX_ROW_CHARS:
        raise UsageError(f"{path} is over {MAX_ROW_CHARS >> 20} MiB; split it into documents")
    try:
        with open_text(path) as file:
            return re.sub(r"\r\n?", "\n", file.read())
    except UnicodeError as error:
        raise UsageError(f"{path} is not text in one encoding; save it as UTF-8") from error


def _read_row_documents(path: Path) -> Iterator[Document]:
    for row_number, raw_row in read_rows(path):
        row = {}
        try:
            if row := normalize_row(raw_row, Columns()):
                yield Document.model_validate(row)
        except ValueError as error:
            raise UsageError(f"{path}, row {row_number}: {format_row_error(error, row)}") from error


class _SearchResult(BaseModel):
    id: int | str
    title: str = ""
    text: str


class SearchService:
    """A client of the endpoints `POST /search` and `POST /read`.

    A cell's arguments are sent only in the request body, so a cell cannot influence which URL is requested.
    """

    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")

    @property
    def tools(self) -> Tools:
        return {"search": self.search, "read": self.read}

    @validate_call
    async def search(self, query: _ShortText, k: _ResultCount = 3) -> list[dict[str, JsonValue]]:
        results = await self._request_field("search", {"query": query, "k": k}, "results", list[_SearchResult])
        return [{"id": result.id, "title": result.title, "text": result.text} for result in results[:k]]

    @validate_call
    async def read(self, id: int | _ShortText) -> str:
        return str(await self._request_field("read", {"id": id}, "text", str))

    async def _request_field(self, endpoint: str, body: JsonValue, field: str, field_type: Any) -> Any:
        """Post `body`, and return the response's `field`. Every failure but an unknown document is an outage."""
        try:
            response = await post_json(f"{self._url}/{endpoint}", body)
            return TypeAdapter(field_type).validate_python(response[field])
        except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
            if endpoint == "read" and isinstance(error, aiohttp.ClientResponseError) and error.status == 404:
                raise ToolError(f"there is no document {body['id']}") from error
            raise Outage("search", describe_http_error(error)) from error
