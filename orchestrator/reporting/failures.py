"""Diagnoses a run or an evaluation in which no tree succeeded, from its stored trees."""

import itertools
import re
import textwrap
from collections import Counter
from pathlib import Path

from orchestrator.agent.prompts import NO_CELL_PREFIX
from orchestrator.runtime.terminal_text import sanitize_lines
from orchestrator.storage import trees
from orchestrator.types import SCORE_ERROR_PREFIX, StopReason

_MAX_TREES = 2000
_MAX_LISTED_CAUSES = 4
_MAX_EXCERPT_CHARS = 600
_EXCEPTION_NAME_PATTERN = re.compile(r"^(\w*(?:Error|Exception|Exit)|Stopped|\w+(?=: .*\(line \d+\)$))\b", re.MULTILINE)
_ADD_WARM_START = "add an SFT warm start with warm_start.teacher.url or warm_start.path"
_ADVICE_BY_CAUSE = {
    "truncated": "Raise limits.reply_tokens, or limits.reasoning_tokens for a reasoning model.",
    "no cell": f"The model does not follow the cell format. Reword rollout.instructions, or {_ADD_WARM_START}.",
    "no finish": f"The cells ran, but the model did not call finish. Raise limits.steps, or {_ADD_WARM_START}.",
    "wrong answer": f"Check the scoring with `r2orch tasks check`. Then try easier tasks.levels, or {_ADD_WARM_START}.",
    "score raised": "The family's score function raised on the answer. Check it with `r2orch tasks check`.",
    "ModuleNotFoundError": "Add the package to sandbox.packages.",
    "MemoryError": "Raise limits.cell_memory_mb.",
    "Stopped": "Raise the limit that the output names, such as limits.cell_seconds or limits.cell_calls.",
    StopReason.CONTEXT_LIMIT: "Raise limits.context_tokens, or lower limits.output_chars.",
    StopReason.TOKEN_LIMIT: "Raise limits.tree_tokens.",
}
_EXCEPTION_ADVICE = f"The cells raise exceptions. Describe the tools in rollout.instructions, or {_ADD_WARM_START}."


def explain_failures(directory: Path) -> str | None:
    """Return the most common causes of failure, an example reply and the settings that address the first cause.

    Return None if the latest trees in `directory` have no failed node.
    """
    if not any(directory.glob("trees/*.parquet")):
        return None
    cause_counts: Counter[str] = Counter()
    example_steps: dict[str, trees.NodeRow | None] = {}
    for _, nodes in itertools.islice(trees.iterate_trees(trees.find_tree_files(directory)), _MAX_TREES):
        for node in nodes:
            if node["success"] == 0:
                cause, step = classify_failure(node)
                cause_counts[cause] += 1
                example_steps.setdefault(cause, step)
    if not cause_counts:
        return None
    top_causes = cause_counts.most_common(_MAX_LISTED_CAUSES)
    main_cause, _ = top_causes[0]
    formatted_counts = ", ".join(f"{cause} ({count})" for cause, count in top_causes)
    lines = [f"Nothing succeeded. Causes of the {cause_counts.total()} failed nodes: {formatted_counts}."]
    if step := example_steps[main_cause]:
        lines += ["Example reply:", _format_excerpt(step["reply"]), "Its output:", _format_excerpt(step["output"])]
    lines.append(_ADVICE_BY_CAUSE.get(main_cause, _EXCEPTION_ADVICE))
    lines.append(f"`r2orch show {directory}` prints complete trees.")
    return sanitize_lines("\n".join(lines))


def classify_failure(node: trees.NodeRow) -> tuple[str, trees.NodeRow | None]:
    """Return the cause of a failed node, and a step that shows it.

    For a node that reached a limit, an error in at least half of its steps is the cause, and otherwise the limit is.
    """
    steps = node["steps"]
    stop_reason = node["ending"]
    if stop_reason == StopReason.FINISHED:
        cause = "score raised" if SCORE_ERROR_PREFIX in steps[-1]["output"] else "wrong answer"
        return cause, steps[-1]

    step_causes = [_classify_step(step) for step in steps]
    if cause_counts := Counter(filter(None, step_causes)):
        cause, count = cause_counts.most_common(1)[0]
        is_truncated_by_context = cause == "truncated" and stop_reason == StopReason.CONTEXT_LIMIT and count == 1
        if 2 * count >= len(steps) and not is_truncated_by_context:
            return cause, steps[step_causes.index(cause)]

    cause = "no finish" if stop_reason == StopReason.STEP_LIMIT else stop_reason
    return cause, steps[-1] if steps else None


def _classify_step(step: trees.NodeRow) -> str | None:
    """Return the format error or the name of the exception that `step` caused, or None if it did not raise."""
    if not step["raised"]:
        return None
    if step["output"].startswith(NO_CELL_PREFIX):
        return "truncated" if step["truncated"] else "no cell"
    exception_names: list[str] = _EXCEPTION_NAME_PATTERN.findall(step["output"])
    return exception_names[-1] if exception_names else "exception"


def _format_excerpt(text: str) -> str:
    if len(text) > _MAX_EXCERPT_CHARS:
        text = f"{text[: _MAX_EXCERPT_CHARS // 2]}\n[...]\n{text[-_MAX_EXCERPT_CHARS // 2 :]}"
    return textwrap.indent(text.strip() or "(empty)", "    ")
