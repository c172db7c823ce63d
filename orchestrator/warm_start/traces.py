"""Reads stored conversations for SFT, and tokenizes them in the layout of this policy's rollouts.

A trace is text, so it may come from any model. Traces of held-out tasks are excluded.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationError

from orchestrator.agent.chat import ChatRenderer
from orchestrator.agent.prompts import NO_CELL_PREFIX, Prompts
from orchestrator.agent.replies import ReplyParser
from orchestrator.config import Limits
from orchestrator.errors import UsageError
from orchestrator.storage import trees
from orchestrator.storage.run_directory import RunDirectory
from orchestrator.tasks.pool import TaskPool
from orchestrator.tasks.rows import read_rows
from orchestrator.types import Task
from skills.validation import format_validation_error

IGNORED_LABEL = -100
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "developer": "system", "tool": "user"}


@dataclass(frozen=True)
class Trace:
    family: str
    turns: tuple[str, ...]
    """Alternating user and assistant turns. The last is an assistant turn."""
    trained_turns: frozenset[int]
    """The indices of the turns that enter the loss."""
    task_digest: int
    system: str = ""
    """The system message of a stored chat, which is appended to the run's system prompt."""


@dataclass(frozen=True)
class SftSample:
    input_ids: Sequence[int]
    labels: Sequence[int]


def _join_text_parts(content: Any) -> Any:
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        return "".join(part.get("text", "") for part in content)
    return content


class _Message(BaseModel):
    role: Annotated[
        Literal["system", "user", "assistant"], BeforeValidator(lambda role: _SHAREGPT_ROLES.get(str(role), role))
    ] = Field(validation_alias=AliasChoices("role", "from"))
    content: Annotated[str, BeforeValidator(_join_text_parts)] = Field(
        validation_alias=AliasChoices("content", "value")
    )


class _ChatRow(BaseModel):
    messages: list[_Message] = Field(validation_alias=AliasChoices("messages", "conversations", "prompt"))
    completion: list[_Message] = []


def read_traces(path: Path, pool: TaskPool, prompts: Prompts, skipped: Counter[str]) -> Iterator[Trace]:
    """Yield each distinct trace at `path`, a run's latest first, and count the excluded ones by reason in `skipped`."""
    if not path.exists():
        raise UsageError(f"warm_start.path: there is no file or directory {path}")
    heldout_digests = {task.digest() for task in pool.heldout}
    heldout_goal_digests = {_digest_goal(task.goal) for task in pool.heldout}
    seen_hashes = set()
    traces = _read_node_traces(path, prompts) if path.is_dir() else _read_chat_traces(path, pool)
    for trace, has_exact_digest in traces:
        if trace.task_digest in (heldout_digests if has_exact_digest else heldout_goal_digests):
            skipped["of held-out tasks"] += 1
        elif trace.family not in pool.families:
            skipped[f"of the family {trace.family}"] += 1
        elif hash(trace) in seen_hashes:
            skipped["repeated"] += 1
        else:
            seen_hashes.add(hash(trace))
            yield trace


def tokenize_traces(
    traces: Iterable[Trace],
    chat: ChatRenderer,
    format_system: Callable[[str], str],
    limits: Limits,
    skipped: Counter[str],
) -> Iterator[tuple[Trace, SftSample]]:
    """Yield each trace with its SFT sample. One that exceeds `limits` is counted in `skipped` instead."""
    for trace in traces:
        system = "\n".join(filter(None, (format_system(trace.family), trace.system)))
        tokens = list(chat.render_prompt(system, [], trace.turns[0])[0])
        labels = [IGNORED_LABEL] * len(tokens)
        max_reply_length = 0
        for index, text in enumerate(trace.turns[1:], 1):
            is_reply = index % 2 == 1
            turn = chat.encode_reply(text) if is_reply else chat.render_observation(tokens[-1], text)
            tokens += turn
            if index in trace.trained_turns:
                labels += turn
                max_reply_length = max(max_reply_length, len(turn))
            else:
                labels += [IGNORED_LABEL] * len(turn)
        if max_reply_length > limits.reply_tokens:
            skipped["over limits.reply_tokens"] += 1
        elif len(tokens) > limits.context_tokens:
            skipped["over limits.context_tokens"] += 1
        else:
            yield trace, SftSample(tokens, labels)


def _read_node_traces(directory: Path, prompts: Prompts) -> Iterator[tuple[Trace, bool]]:
    """Yield the trace of each successful node, and whether its digest is the task's and not only the goal's.

    From a run, only the training trees are read, because the other trees belong to its held-out tasks.
    """
    files = trees.find_tree_files(directory)
    if RunDirectory(directory).read_identity():
        files = [file for file in files if file.name.startswith("train")]
    for _, nodes in trees.iterate_trees(files):
        task_digest = nodes[0]["task_digest"]
        for node in nodes:
            if node["success"] == 1 and node["steps"]:
                digest = _digest_goal(nodes[0]["goal"]) if task_digest is None else task_digest
                yield _build_node_trace(node, digest, prompts), task_digest is not None


def _build_node_trace(node: trees.NodeRow, task_digest: int, prompts: Prompts) -> Trace:
    """Return the trace of `node` without reasoning blocks. A step that raised stays in context but has no loss."""
    turns = list(node["prompt_turns"] or [node["goal"]])
    trained_turns = set()
    for step in node["steps"]:
        if not step["raised"]:
            trained_turns.add(len(turns))
        output = step["output"]
        if step["raised"] and output.startswith(NO_CELL_PREFIX):
            output = prompts.truncated if step["truncated"] else prompts.no_cell
        turns += [ReplyParser().strip_reasoning(step["reply"]), prompts.format_observation(output)]
    return Trace(node["family"], tuple(turns[:-1]), frozenset(trained_turns), task_digest)


def _read_chat_traces(file: Path, pool: TaskPool) -> Iterator[tuple[Trace, bool]]:
    """Yield the trace of each chat in `file`, and False because only its goal's digest is known.

    A chat counts as a task of the run's first family, whose goal is the first user message.
    """
    for row_number, row in read_rows(file):
        try:
            chat_row = _ChatRow.model_validate(row)
        except ValidationError as error:
            hint = "" if isinstance(row, dict) else "expected an object with `messages`: "
            raise UsageError(f"{file}, row {row_number}: {hint}{format_validation_error(error)}") from error
        messages = [*chat_row.messages, *chat_row.completion]
        system = "\n".join(message.content for message in messages if message.role == "system")
        dialogue = (message for message in messages if message.role != "system")
        turns = [
            (role, "\n".join(message.content for message in same_role))
            for role, same_role in itertools.groupby(dialogue, lambda message: message.role)
        ]
        if len(turns) < 2 or turns[0][0] != "user":
            raise UsageError(f"{file}, row {row_number}: expected a user message and then an assistant message")
        if turns[-1][0] == "user":
            turns.pop()
        texts = tuple(ReplyParser().strip_reasoning(text) if role == "assistant" else text for role, text in turns)
        trace = Trace(
            family=next(iter(pool.families)),
            turns=texts,
            trained_turns=frozenset(range(1, len(texts), 2)),
            task_digest=_digest_goal(texts[0]),
            system=system,
        )
        yield trace, False


def _digest_goal(goal: str) -> int:
    return Task("", "", "", goal).digest()
