"""The `qa` family: HotpotQA, NQ-Open, TriviaQA, MuSiQue, Bamboogle and similar files, scored by exact match or F1."""

import contextlib
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from orchestrator.config import SourceConfig
from orchestrator.errors import UsageError
from orchestrator.tasks.answer_text import extract_answer
from orchestrator.tasks.columns import (
    ANSWER_COLUMNS,
    CONTEXT_COLUMNS,
    QUESTION_COLUMNS,
    Level,
    Row,
    Text,
    build_column_field,
    parse_nested,
    reject_spreadsheet_error,
)
from orchestrator.tasks.corpus import SEARCH_TOOL_GUIDE, Corpus, Document, SearchService, read_corpus
from orchestrator.tasks.files import load_split
from orchestrator.tasks.layouts import build_goal, unwrap_target
from orchestrator.tasks.numbers import CURRENCY_SIGNS, parse_number
from orchestrator.tasks.options import parse_options
from orchestrator.tasks.protocol import Answer, Episode, Family, Question, Tools
from orchestrator.tasks.qa_metrics import (
    compute_exact_match,
    compute_f1,
    compute_squad_exact_match,
    compute_squad_f1,
    tokenize_answer,
)
from orchestrator.tasks.skipped import UnanswerableRowError
from orchestrator.types import JsonValue, Task

type _Passages = tuple[tuple[str, str], ...]
"""Titles and texts, as a hashable value."""

_MAX_ANSWER_CHARS = 10_000
_ANSWER_GUIDE = "Finish with the answer alone, in a few words."
_CURRENCY_SIGN = re.compile(f"[{CURRENCY_SIGNS}]")
_DECIMAL_AMOUNT = re.compile(rf"-?[{CURRENCY_SIGNS}]? ?[\d,]*\.?\d+ ?[{CURRENCY_SIGNS}]?")

_get_cached_corpus = functools.lru_cache(64)(Corpus)
"""Lets the trees of a group share the index of their task's passages."""


def _normalize_answers(value: Any) -> list[Any]:
    """Return the non-blank answers in a single answer, a list, TriviaQA's value and aliases, or SQuAD's texts."""
    value = parse_nested(unwrap_target(value))
    if isinstance(value, dict):
        value = value["text"] if "text" in value else [value.get("value"), *(value.get("aliases") or ())]
    answers = value if isinstance(value, list) else [value]
    answers = [answer.get("text") if isinstance(answer, dict) else answer for answer in answers]
    return [answer for answer in answers if not isinstance(answer, str) or answer.strip()]


def _normalize_passages(value: Any) -> list[Any]:
    """Return the non-blank documents in texts, documents, or either layout of HotpotQA's titles and sentences."""
    value = parse_nested(value)
    if isinstance(value, dict) and {"title", "sentences"} <= value.keys():
        value = list(map(list, zip(value["title"], value["sentences"], strict=True)))
    documents = []
    for passage in value if isinstance(value, list) else [value]:
        match passage:
            case str(text):
                documents.append({"text": text})
            case [str(title), list(sentences)]:
                documents.append({"title": title, "text": " ".join(map(str, sentences))})
            case _:
                documents.append(passage)
    return [document for document in documents if not _has_blank_text(document)]


def _has_blank_text(document: Any) -> bool:
    return isinstance(document, dict) and "text" in document and not str(document["text"]).strip()


class _Row(BaseModel):
    question: Text = build_column_field(*QUESTION_COLUMNS)
    answers: Annotated[list[Text], BeforeValidator(_normalize_answers)] = build_column_field(*ANSWER_COLUMNS)
    answer_aliases: Annotated[list[Text], BeforeValidator(parse_nested)] = []
    passages: Annotated[list[Document], BeforeValidator(_normalize_passages)] = build_column_field(
        *CONTEXT_COLUMNS, default=[]
    )
    level: Level = "all"


class _Options(BaseModel):
    metric: Literal["exact_match", "f1"] = "exact_match"
    corpus: str | None = None
    search_url: Annotated[str, Field(pattern="^https?://")] | None = None
    closed_book: bool = False


@dataclass(frozen=True)
class QaData:
    answers: Sequence[str]
    """The gold answers, and then their aliases."""
    passages: _Passages
    """Empty unless the task searches the passages of its row."""


class Qa(Family):
    name = "qa"

    def __init__(self, config: SourceConfig, seed: int) -> None:
        self._options = parse_options(config, _Options)
        self._shared_tools = _build_shared_tools(self._options)
        self.tool_guide = _ANSWER_GUIDE if self._options.closed_book else SEARCH_TOOL_GUIDE + _ANSWER_GUIDE
        self._skips_rows_without_passages = False
        self._rows_with_passages = 0
        self._rows_without_passages = 0
        self._load_tasks(config)
        # If most rows have passages, the others are defective and are skipped. Otherwise the family stays `unfit`.
        if self.unfit and self._rows_with_passages >= self._rows_without_passages:
            self._skips_rows_without_passages = True
            self.unfit = None
            self._load_tasks(config)

    def _load_tasks(self, config: SourceConfig) -> None:
        self.train, self.heldout = load_split(
            config,
            self._parse_row,
            get_gold=lambda task: min(map(tokenize_answer, task.data.answers)),
            get_variant=lambda task: task.data.passages,
        )

    def _parse_row(self, task_id: str, row: Row) -> Task:
        fields = _Row.model_validate(row)
        if not fields.answers:
            raise UnanswerableRowError("its list of answers is empty")
        for answer in fields.answers:
            reject_spreadsheet_error(answer, "answer")
        goal = build_goal(row, fields.question)
        if fields.passages:
            self._rows_with_passages += 1
        else:
            self._rows_without_passages += 1
        searches_row = self._shared_tools is None
        if searches_row and not fields.passages:
            if self._skips_rows_without_passages:
                raise ValueError("it has no passages to search")
            self.unfit = self.unfit or (
                f"{task_id} has no passages to search: set tasks.options.corpus, tasks.options.search_url "
                "or tasks.options.closed_book=true"
            )
        passages = _freeze_documents(fields.passages) if searches_row else ()
        return Task(task_id, self.name, fields.level, goal, QaData(fields.answers + fields.answer_aliases, passages))

    def start(self, task: Task) -> Question:
        tools = _get_cached_corpus(task.data.passages).tools if self._shared_tools is None else self._shared_tools
        return Question(task.goal, lambda value: self.measures(task, value)[self._options.metric], tools)

    def measures(self, task: Task, value: JsonValue) -> Mapping[str, float]:
        """Return each metric's maximum over the gold answers. Only a short text or a number counts as an answer."""
        is_answer = isinstance(value, str | int | float) and len(str(value)) <= _MAX_ANSWER_CHARS
        text = str(value) if is_answer else ""
        answer = extract_answer(text)
        pairs = [(_match_gold_spelling(value, answer, gold), gold) for gold in task.data.answers]
        return {
            "exact_match": max(compute_exact_match(prediction, gold) for prediction, gold in pairs),
            "f1": max(compute_f1(prediction, gold) for prediction, gold in pairs),
            "squad_exact_match": max(compute_squad_exact_match(text, gold) for gold in task.data.answers),
            "squad_f1": max(compute_squad_f1(text, gold) for gold in task.data.answers),
        }

    def reference(self, task: Task) -> Answer:
        return Answer(task.data.answers[0])

    def wrong(self, task: Task) -> Answer:
        return Answer(f"not {task.data.answers[0]}")

    def pose(self, goal: str, context: JsonValue) -> Episode:
        """Return an episode that searches the shared corpus or service, or else the passages in `context`."""
        if self._shared_tools is not None:
            return Question(goal, tools=self._shared_tools, context=context)
        with contextlib.suppress(ValueError, TypeError):
            if passages := _freeze_documents(map(Document.model_validate, _normalize_passages(context))):
                return Question(goal, tools=Corpus(passages).tools)
        raise UsageError("this agent searches a question's passages; give them as the context: a text, or a list")


def _build_shared_tools(options: _Options) -> Tools | None:
    """Return the tools that all tasks share, or None if each task searches the passages of its row."""
    if sum(map(bool, (options.corpus, options.search_url, options.closed_book))) > 1:
        raise UsageError("tasks.options: set only one of corpus, search_url and closed_book")
    if options.corpus:
        return read_corpus(Path(options.corpus).expanduser()).tools
    if options.search_url:
        return SearchService(options.search_url).tools
    return {} if options.closed_book else None


def _freeze_documents(documents: Iterable[Document]) -> _Passages:
    return tuple((document.title, document.text) for document in documents)


def _match_gold_spelling(value: JsonValue, text: str, gold: str) -> str:
    """Return `gold` if `value` is the same answer in a type that cannot show its spelling, and otherwise `text`.

    A float has no trailing zero, a bare number has no currency sign, and a boolean stands for yes or no.
    """
    if isinstance(value, bool):
        return gold if compute_exact_match("yes" if value else "no", gold) else text
    if value == gold:
        return gold
    gold_number = parse_number(gold) if _DECIMAL_AMOUNT.fullmatch(gold) else None
    if gold_number is None or gold_number != parse_number(text):
        return text
    only_one_has_currency = bool(_CURRENCY_SIGN.search(gold)) != bool(_CURRENCY_SIGN.search(text))
    return gold if only_one_has_currency or isinstance(value, float) else text
