"""Extracts the skill writer's input from training groups: each failure, paired with the most similar success."""

import functools
from collections.abc import Mapping, Sequence

from orchestrator.agent.prompts import NO_CELL_PREFIX
from orchestrator.types import Arm, Group, Node
from skills.extraction import Failure, Steps, Success
from skills.lifecycle import SkillLifecycle
from skills.retrieval import ScoreFunction, build_bm25_index


def collect_failures(
    groups: Sequence[Group], lifecycle: SkillLifecycle, tool_guides: Mapping[str, str] | None = None
) -> list[Failure]:
    """Return the failed nodes of the failed trees, for the skill writer. `tool_guides` is by family name.

    The hidden arm is excluded, because the skill that it lacked is already in the library.
    """
    success_index = _SuccessIndex(groups)
    return [
        Failure(
            task_id=group.task.id,
            family=group.task.family,
            level=group.task.level,
            goal=node.goal,
            steps=_get_steps(node),
            weak=lifecycle.find_rewrite_candidate(node.skills),
            success=success_index.find_success(group.task.family, group.task.id, node.goal),
            has_action=not all(step.output.startswith(NO_CELL_PREFIX) for step in node.steps),
            tool_guide=tool_guides[group.task.family] if tool_guides else "",
        )
        for group in groups
        for tree in group.trees
        if tree.arm is Arm.SHOWN and tree.success == 0
        for node in tree.nodes
        if node.success == 0 and node.steps
    ]


class _SuccessIndex:
    """Holds the shortest successful node for each task and goal of `groups`."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self._successes: dict[str, dict[tuple[str, str], Success]] = {group.task.family: {} for group in groups}
        self._get_index = functools.cache(self._build_index)
        for group in groups:
            nodes = [node for tree in group.trees for node in tree.nodes if node.success == 1]
            for node in sorted(nodes, key=lambda node: sum(len(step.reply) for step in node.steps)):
                success = Success(group.task.id, node.goal, _get_steps(node))
                self._successes[group.task.family].setdefault((success.task_id, success.goal), success)

    def find_success(self, family: str, task_id: str, goal: str) -> Success | None:
        """Return a success on the same task and goal, or else the best BM25 match for `goal` in `family`."""
        successes = self._successes[family]
        if not successes or (task_id, goal) in successes:
            return successes.get((task_id, goal))
        scores = self._get_index(family)(goal)
        return list(successes.values())[scores.argmax()] if scores.max() > 0 else None

    def _build_index(self, family: str) -> ScoreFunction:
        return build_bm25_index([success.goal for success in self._successes[family].values()])


def _get_steps(node: Node) -> Steps:
    return tuple((step.reply, step.output) for step in node.steps)
