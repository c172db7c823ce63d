"""A skill writer that shows a language model a failure beside a success, and parses the reply into a card."""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from pydantic_core import from_json

from skills.cards import Card
from skills.extraction import Failure, Steps
from skills.lifecycle import Skill
from skills.retrieval import extract_keywords

type CompleteFunction = Callable[[Sequence[str]], Sequence[str]]
"""Returns one reply for each prompt, or raises `WriterError`."""

_MAX_FAILURE_STEPS = 3
_MAX_SUCCESS_STEPS = 2
_FIELD_LINE = re.compile(r"^[\s#>*_-]*(name|when|fact|do|avoid)[*_]*:[*_]*(.*)$", re.ASCII | re.I | re.MULTILINE)
_EXAMPLE_FAILURE = Failure(
    task_id="example",
    family="",
    level="",
    goal="Book room 12 in the north wing",
    steps=(("finish(book('12', wing='1'))", "the north wing is called tower B"),),
)
_EXAMPLE_FIELDS = {
    "fact": "the north wing is called tower B",
    "do": "use tower B as the wing",
    "when": "north wing",
    "name": "north wing",
}
"""In the order of generation. A model that names the card first commits to a generic topic."""
CARD_SCHEMA = {
    "type": "object",
    "properties": {name: {"type": "string"} for name in _EXAMPLE_FIELDS},
    "required": list(_EXAMPLE_FIELDS),
    "additionalProperties": False,
}
"""The JSON schema of a reply. It has only the keywords that every provider's strict mode supports."""
_INSTRUCTIONS = (
    "An agent failed. Write a note for similar tasks: the fact that it missed, what to do given that fact, when "
    "(keywords of the task), and a name. Be specific, and leave out the task's own numbers."
)


class ModelWriter:
    def __init__(
        self,
        complete: CompleteFunction,
        attempts: int,
        uses_json: bool = False,
        skills: Mapping[str, Skill] | None = None,
    ) -> None:
        """With `uses_json`, the prompt asks for an object of `CARD_SCHEMA`, and otherwise for one line per field.

        `skills` is a live view of the library, by name.
        """
        self._skills = {} if skills is None else skills
        self._complete = complete
        self._attempts = attempts
        self._uses_json = uses_json

    def __call__(self, failures: Sequence[Failure]) -> Iterator[Card]:
        """Return one card for each of the first `attempts` failures of `rank_failures`."""
        selected_failures = rank_failures(failures)[: self._attempts]
        replies = self._complete([build_prompt(failure, self._uses_json) for failure in selected_failures])
        return map(self._create_card, replies, selected_failures, strict=False)

    def _create_card(self, reply: str, failure: Failure) -> Card:
        """Name the card by its content, because a model's names neither identify nor distinguish its cards.

        A card that restates the fact of a skill in use takes that skill's name, and so is a duplicate or a rewrite: two
        redundant cards would each show no benefit. Any other card gets a numbered name instead of a used one.
        """
        card = parse_card(reply, failure)
        for name, skill in self._skills.items():
            if skill.state.in_use and _states_same_fact(card, skill.card):
                return replace(card, name=name)
        if card.name not in self._skills or (failure.weak and failure.weak.name == card.name):
            return card
        numbered_names = (f"{card.name}-{number}" for number in itertools.count(2))
        return replace(card, name=next(name for name in numbered_names if name not in self._skills))


def rank_failures(failures: Sequence[Failure]) -> list[Failure]:
    """Return one failure for each task, the most informative first.

    A task's last failure is used, because it is the deepest node and therefore the closest to the cause. Failures with
    a success on their own task come first. One that repeats an earlier one's last output would give the same card, and
    one without an action has revealed nothing, so these come last.
    """
    failures_by_task = {failure.task_id: failure for failure in failures}
    failures_by_task |= {failure.task_id: failure for failure in failures if failure.has_action}
    ranked = sorted(failures_by_task.values(), key=lambda failure: not _has_own_success(failure))
    first_task_by_output: dict[str, str] = {}

    def is_repeated(failure: Failure) -> bool:
        output = failure.steps[-1][1] if failure.steps else ""
        return first_task_by_output.setdefault(output, failure.task_id) != failure.task_id

    return sorted(ranked, key=lambda failure: (not failure.has_action, is_repeated(failure)))


def build_prompt(failure: Failure, uses_json: bool = False) -> str:
    """Return the instructions, a one-shot example and `failure`. The constant parts are first, for prefix caching."""
    if uses_json:
        example_reply = json.dumps(_EXAMPLE_FIELDS)
    else:
        example_reply = "\n".join(f"{key.title()}: {value}" for key, value in _EXAMPLE_FIELDS.items())
    example = f"Example:\n{_format_failure(_EXAMPLE_FAILURE, uses_json)}\n{example_reply}"
    return "\n\n".join([_INSTRUCTIONS, example, _format_failure(failure, uses_json)])


def _format_failure(failure: Failure, uses_json: bool) -> str:
    lines = [f"Guide: {truncate_middle(failure.tool_guide)}"] if failure.tool_guide else []
    lines.append(f"Failed task: {truncate_middle(failure.goal)}")
    lines += _format_steps(failure.steps[-_MAX_FAILURE_STEPS:], uses_json)
    if success := failure.success:
        if _has_own_success(failure):
            lines.append("Another attempt at this task succeeded.")
        else:
            lines.append(f"A similar task that it solved: {truncate_middle(success.goal)}")
        lines += _format_steps(success.steps[-_MAX_SUCCESS_STEPS:], uses_json)
    if failure.weak:
        lines.append(f"It had read this, which did not help:\n{failure.weak.text}To replace that, use the same name.")
    return "\n".join([*lines, "Note for the failed task, as JSON:" if uses_json else "Note for the failed task:"])


def parse_card(reply: str, failure: Failure) -> Card:
    """Parse a `reply` in either format. A field that is missing or copies the example stays empty, for the guards."""
    content = reply.rpartition("</think>")[2]
    fields: dict[str, str] = {}
    for key, value in _parse_json_fields(content) or _FIELD_LINE.findall(content):
        if value.strip() != _EXAMPLE_FIELDS.get(key.casefold()):
            fields.setdefault(key.casefold(), " ".join(value.split()))
    source_ids = [failure.task_id, failure.success.task_id] if failure.success else [failure.task_id]
    return Card(
        name="-".join(re.findall(r"[a-z0-9]+", fields.get("name", "").lower())),
        when=fields.get("when", ""),
        do=_build_advice(fields.get("fact", ""), fields.get("do", ""), failure),
        pitfall=fields.get("avoid", ""),
        family=failure.family,
        sources=tuple(dict.fromkeys(source_ids)),
    )


def drop_incomplete_field(truncated_reply: str) -> str:
    """Return the reply without its last line. JSON is unchanged, because its parser drops an unterminated string."""
    return truncated_reply if _parse_json_fields(truncated_reply) else truncated_reply.rpartition("\n")[0]


def truncate_middle(text: str, max_chars: int = 600) -> str:
    """Keep `max_chars` characters from the two ends of `text`, and mark the omission."""
    if len(text) <= max_chars:
        return text
    return f"{text[: max_chars // 2]} [...] {text[-max_chars // 2 :]}"


def _states_same_fact(card: Card, other: Card) -> bool:
    """Return whether two cards of one family have the same keywords in the sentence before the action."""
    fact, separator, _ = card.do.partition(". ")
    other_fact = other.do.partition(". ")[0]
    return bool(separator) and card.family == other.family and extract_keywords(fact) == extract_keywords(other_fact)


def _has_own_success(failure: Failure) -> bool:
    success = failure.success
    return success is not None and (success.task_id, success.goal) == (failure.task_id, failure.goal)


def _build_advice(fact: str, action: str, failure: Failure) -> str:
    """Join `fact` and `action`. Drop an action that repeats the failed reply, or that an unescaped quote has ended."""
    failed_reply = failure.steps[-1][0].replace('"', "'") if failure.steps else ""
    if action.endswith(("(", "[")) or (fact and action and action.replace('"', "'") in failed_reply):
        return fact
    return f"{fact.removesuffix('.')}. {action}" if fact and action else action


def _format_steps(steps: Steps, uses_json: bool) -> list[str]:
    """With `uses_json`, code gets single quotes where it has none: a copied double quote would end a JSON string."""
    parts = []
    for reply, output in steps:
        text = reply.replace('"', "'") if uses_json and "'" not in reply else reply
        parts.append(f"It wrote: {truncate_middle(text.strip())}\nIt saw: {truncate_middle(output)}")
    return parts


def _parse_json_fields(text: str) -> list[tuple[str, str]]:
    """Return the card's fields in the JSON object at the first brace of `text`, which may be incomplete."""
    if "{" in text:
        with contextlib.suppress(ValueError):
            values = from_json(text[text.index("{") :].encode(errors="replace"), allow_partial=True)
            texts = [(key, value) for key, value in values.items() if isinstance(value, str)]
            return [(key, text) for key, text in texts if key.casefold() in (*_EXAMPLE_FIELDS, "avoid")]
    return []
