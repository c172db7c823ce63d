"""Extracts skill cards from failed rollouts, and from the successes that they are paired with.

A writer sees only what the episodes showed, never a gold answer, and the guards check each card before its trial.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from skills import guards
from skills.cards import Card, Decision, Reason, State
from skills.errors import WriterError
from skills.lifecycle import SkillLifecycle

type Steps = tuple[tuple[str, str], ...]
"""The policy's reply and the cell's output, for each step."""


@dataclass(frozen=True)
class Success:
    """A successful node of a training task."""

    task_id: str
    goal: str
    steps: Steps


@dataclass(frozen=True)
class Failure:
    """A failed node of a training task. It contains no gold answer. Its field names are public."""

    task_id: str
    family: str
    level: str
    goal: str
    steps: Steps
    weak: Card | None = None
    """The least helpful card that the node read, if a writer may rewrite it."""
    success: Success | None = None
    """A success of the same cycle: on the same task and goal, or else on the most similar goal of the family."""
    has_action: bool = True
    """Whether any reply held a cell or stated an answer."""
    tool_guide: str = ""
    """The family's description of its tools and its answer format."""


type Writer = Callable[[Sequence[Failure]], Iterable[Card]]
"""Yields cards, best first. A card with the name of a failure's `weak` card replaces that card.

The result is consumed lazily, only while the library can accept another card.
"""


def extract_skills(
    failures: Sequence[Failure], answers: Mapping[str, str], writer: Writer, lifecycle: SkillLifecycle, cycle: int
) -> Counter[str]:
    """Start a trial for each valid card that `writer` produces, and return the number of refusals by reason.

    `answers` maps a task id to its gold answer, unless that is a label that many tasks share.
    """
    refusal_counts: Counter[str] = Counter()
    rewritable_cards = {failure.weak.name: failure.weak for failure in failures if failure.weak}
    redacted_failures = [
        _redact_answers(failure, answers) for failure in failures if lifecycle.has_capacity or failure.weak
    ]
    if not redacted_failures:
        return refusal_counts
    try:
        for card in writer(redacted_failures):
            replaced_card = rewritable_cards.get(card.name)
            if refusal_reason := _check_card(card, replaced_card, failures, answers, lifecycle):
                refusal_counts[refusal_reason] += 1
                continue
            reason = Reason.REWRITTEN if replaced_card else Reason.DISTILLED
            lifecycle.apply_decision(Decision(card, State.TRIAL, reason, cycle))
            rewritable_cards.pop(card.name, None)
            if not (lifecycle.has_capacity or rewritable_cards):
                break
    except WriterError:
        refusal_counts["writer failed"] += 1
    return refusal_counts


def _check_card(
    card: Card,
    replaced_card: Card | None,
    failures: Sequence[Failure],
    answers: Mapping[str, str],
    lifecycle: SkillLifecycle,
) -> str | None:
    """Return the reason to refuse `card`, or None. The reasons are part of the metric keys `skills/refused/*`."""
    nodes = [node for failure in failures for node in (failure, failure.success) if node]
    guard_reason = guards.get_refusal_reason(
        card,
        existing_cards=(skill.card for skill in lifecycle.skills.values() if skill.card != replaced_card),
        goals={node.goal for node in nodes if node.task_id in card.sources},
        answers={answers[task_id] for task_id in card.sources if task_id in answers},
    )
    if guard_reason:
        return guard_reason
    if replaced_card:
        return "duplicate" if guards.is_near_duplicate(card, replaced_card) else None
    return None if lifecycle.has_capacity else "no room"


def _redact_answers(failure: Failure, answers: Mapping[str, str]) -> Failure:
    """Mask gold answers in the outputs of `failure`, since a tool may reveal one, and in all steps of its success."""

    def mask_answer(text: str, task_id: str) -> str:
        answer = answers.get(task_id)
        return guards.compile_answer_pattern(answer).sub("[hidden]", text) if answer else text

    if success := failure.success:
        task_id = success.task_id
        steps = tuple((mask_answer(reply, task_id), mask_answer(output, task_id)) for reply, output in success.steps)
        success = replace(success, steps=steps)
    steps = tuple((reply, mask_answer(output, failure.task_id)) for reply, output in failure.steps)
    return replace(failure, steps=steps, success=success)
