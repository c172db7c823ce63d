"""Computes the flat row of metrics of each cycle, and the summary of a run from those rows.

The keys are a stored format: resuming, `r2orch report` and `r2orch compare` read them from `metrics.jsonl`.
"""

import contextlib
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING, Any

from orchestrator.algorithms.advantages import compute_rewards
from orchestrator.reporting.intervals import compute_wilson_interval
from orchestrator.storage.run_directory import count_rollouts
from orchestrator.types import Arm, Group, SearchResult, Step, StopReason, Tree
from skills.cards import Reason, State
from skills.evidence import Contrast, compute_benefit_interval
from skills.lifecycle import SkillLifecycle

if TYPE_CHECKING:  # A run without weights does not import torch.
    from orchestrator.trainer.learner import Learner
    from orchestrator.trainer.trainer import UpdateMetrics

type MetricsRow = dict[str, Any]


class PhaseTimer:
    """Records the wall-clock time of each phase of a cycle, as in `with timer("rollout"): ...`."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextlib.contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        """Time the block as `phase`, excluding the time of any phase that is nested in it."""
        start_time = time.perf_counter()
        seconds_before = sum(self.seconds.values())
        yield
        nested_seconds = sum(self.seconds.values()) - seconds_before
        self.seconds[phase] = time.perf_counter() - start_time - nested_seconds


@dataclass(frozen=True)
class CycleResult:
    """Everything that one cycle produced. Cycle 0 only evaluates the initial weights."""

    number: int
    groups: Sequence[Group] = ()
    update: UpdateMetrics | None = None
    contrasts: Sequence[Contrast] = ()
    refusal_counts: Mapping[str, int] = field(default_factory=dict)
    """The number of new cards that were refused, by reason."""
    heldout_groups: Sequence[Group] = ()
    """The zero-skill evaluation, if the cycle had one."""
    timer: PhaseTimer = field(default_factory=PhaseTimer)
    learnability: Sequence[float] = ()
    heldout_trees_with_skills: Sequence[Tree] = ()
    """The same held-out tasks, evaluated with the skills in use."""
    search: SearchResult = field(default_factory=SearchResult)

    @property
    def trained_groups(self) -> list[Group]:
        """The on-policy groups, followed by the successes of the search."""
        return [*self.groups, *self.search.groups]


def compute_cycle_metrics(
    cycle: CycleResult, lifecycle: SkillLifecycle, weight_version: int, delegation_bonus: float
) -> MetricsRow:
    """Return the metrics of `cycle` under `section/name` keys, omitting the undefined ones.

    `weight_version` is the version after the cycle's update.
    """
    train_trees = _list_trees(cycle.groups)
    heldout_trees = _list_trees(cycle.heldout_groups)
    sections: dict[str, Mapping[str, Any]] = {
        "train": _compute_tree_metrics(train_trees) | {"staleness": _compute_staleness(cycle, weight_version)},
        "train/success": _compute_success_by_arm(train_trees),
        "zero_skill": _compute_tree_metrics(heldout_trees) | _compute_success_with_interval(heldout_trees),
        "zero_skill/success": _compute_success_by_family(cycle.heldout_groups),
        "with_skills": _compute_success_with_interval(cycle.heldout_trees_with_skills),
        "search": _compute_search_metrics(cycle.search),
        "depth": _compute_depth_metrics(train_trees, delegation_bonus),
        "proposer": {"learnability": fmean(cycle.learnability) if cycle.learnability else None},
        "proposer/picked": Counter(f"{group.task.family}/{group.task.level}" for group in cycle.groups),
        "skill": _compute_benefit_metrics(cycle.contrasts, lifecycle),
        "update": cycle.update.to_metrics() if cycle.update else {},
        "skills": {state.value: lifecycle.count_skills(state) for state in State},
        "skills/refused": cycle.refusal_counts,
        "seconds": cycle.timer.seconds,
    }
    row: MetricsRow = {"cycle": cycle.number}
    for section, values in sections.items():
        row |= {f"{section}/{name}": value for name, value in values.items() if value is not None}
    return row


def compute_speed_metrics(cycle: CycleResult, learner: Learner | None) -> MetricsRow:
    """Return the throughput, the MFU and the peak memory of a training cycle.

    Sampled tokens are divided by the time of the cycle without its evaluation, because rollouts that overlap the update
    have no separate phase.
    """
    if cycle.update is None or learner is None:
        return {}
    from orchestrator.trainer.cost_model import get_peak_bytes

    seconds = cycle.timer.seconds
    training_seconds = sum(seconds.values()) - seconds.get("evaluation", 0)
    sampled_tokens = sum(len(step.logprobs) for step in _iterate_steps(cycle.groups))
    return {
        "speed/sampled_tokens_per_s": sampled_tokens / training_seconds,
        "speed/trained_tokens_per_s": cycle.update.unique_tokens / seconds["update"],
        "speed/mfu": cycle.update.flops / seconds["update"] / learner.peak_flops,
        "speed/peak_gib": get_peak_bytes(learner.policy.device) / 2**30,
    }


def _compute_search_metrics(search: SearchResult) -> MetricsRow:
    if not search.task_count:
        return {}
    return {"tasks": search.task_count, "solved": len(search.groups), "trees": search.tree_count}


def compute_success_rate(trees: Sequence[Tree]) -> float | None:
    """Return the mean success of the trees whose outcome is known, or None if there is no such tree."""
    successes = _list_known_successes(trees)
    return fmean(successes) if successes else None


def _list_trees(groups: Sequence[Group]) -> list[Tree]:
    return [tree for group in groups for tree in group.trees]


def _iterate_steps(groups: Sequence[Group]) -> Iterator[Step]:
    for tree in _list_trees(groups):
        for node in tree.nodes:
            yield from node.steps


def _list_known_successes(trees: Sequence[Tree]) -> list[float]:
    return [tree.success for tree in trees if tree.success is not None]


def _compute_staleness(cycle: CycleResult, weight_version: int) -> int | None:
    """Return by how many updates the oldest sampled step lagged behind the weights that were trained on it."""
    has_updated = cycle.update is not None and not cycle.update.skip_reason
    trained_version = weight_version - 1 if has_updated else weight_version
    return max((trained_version - step.weight_version for step in _iterate_steps(cycle.groups)), default=None)


def _compute_success_with_interval(trees: Sequence[Tree]) -> MetricsRow:
    low, high = compute_wilson_interval(_list_known_successes(trees))
    return {"success": compute_success_rate(trees), "low": low, "high": high}


def _compute_success_by_arm(trees: Sequence[Tree]) -> MetricsRow:
    return {arm.value: compute_success_rate([tree for tree in trees if tree.arm is arm]) for arm in Arm}


def _compute_success_by_family(groups: Sequence[Group]) -> MetricsRow:
    """Return the success rate of each task family, or nothing if `groups` has only one family."""
    trees_by_family: dict[str, list[Tree]] = defaultdict(list)
    for group in groups:
        trees_by_family[group.task.family].extend(group.trees)
    if len(trees_by_family) < 2:
        return {}
    return {family: compute_success_rate(trees) for family, trees in trees_by_family.items()}


def _compute_benefit_metrics(contrasts: Sequence[Contrast], lifecycle: SkillLifecycle) -> MetricsRow:
    """Return the recent benefit and its interval for each skill that `contrasts` tested."""
    metrics: MetricsRow = {}
    for skill_name in dict.fromkeys(contrast.skill_name for contrast in contrasts):
        if recent_contrasts := lifecycle.skills[skill_name].recent_contrasts:
            interval = compute_benefit_interval(recent_contrasts)
            metrics |= {f"{skill_name}/{key}": value for key, value in interval.items()}
    return metrics


def _compute_depth_metrics(trees: Sequence[Tree], delegation_bonus: float) -> MetricsRow:
    """Return the count, mean success and mean reward at each depth, over the nodes whose outcome is known."""
    successes_by_depth: dict[int, list[float]] = defaultdict(list)
    rewards_by_depth: dict[int, list[float]] = defaultdict(list)
    for tree in trees:
        for node, reward in compute_rewards(tree, delegation_bonus):
            successes_by_depth[node.depth].append(node.success or 0.0)
            rewards_by_depth[node.depth].append(reward)
    metrics: MetricsRow = {}
    for depth, successes in sorted(successes_by_depth.items()):
        metrics[f"{depth}/nodes"] = len(successes)
        metrics[f"{depth}/success"] = fmean(successes)
        metrics[f"{depth}/reward"] = fmean(rewards_by_depth[depth])
    return metrics


def _compute_tree_metrics(trees: Sequence[Tree]) -> MetricsRow:
    """Return counts and rates over `trees`. A tree counts either as `known` or under the component that failed."""
    if not trees:
        return {}
    nodes = [node for tree in trees for node in tree.nodes]
    steps = [step for node in nodes for step in node.steps]
    outage_counts = Counter(f"unknown/{tree.failed_component}" for tree in trees if tree.outage)
    stop_reason_counts = Counter(f"ending/{node.stop_reason.value.replace(' ', '_')}" for node in nodes)
    return {
        "trees": len(trees),
        "known": len(_list_known_successes(trees)),
        "success": compute_success_rate(trees),
        "effective_answers": compute_effective_answer_count(trees),
        "nodes": len(nodes),
        "max_depth": max(tree.depth for tree in trees),
        "max_successful_depth": max((tree.depth for tree in trees if tree.success), default=None),
        "sampled_tokens": sum(len(step.logprobs) for step in steps),
        "raised_share": fmean(step.raised for step in steps) if steps else None,
        "truncated_share": fmean(step.truncated for step in steps) if steps else None,
        **outage_counts,
        **stop_reason_counts,
    }


def compute_effective_answer_count(trees: Sequence[Tree]) -> float | None:
    """Return the exponential of the entropy of the finished roots' answers. It is 1 for a collapsed policy."""
    roots = [tree.nodes[0] for tree in trees if tree.success is not None]
    counts = Counter(repr(root.value) for root in roots if root.stop_reason is StopReason.FINISHED)
    if not counts:
        return None
    shares = [count / counts.total() for count in counts.values()]
    return math.exp(-math.fsum(share * math.log(share) for share in shares))


def find_best_evaluation(rows: Sequence[MetricsRow], section: str = "zero_skill") -> MetricsRow | None:
    """Return the cycle and the score of the first evaluation with the highest success in `section`."""
    key = f"{section}/success"
    evaluations = [{"cycle": row["cycle"], "success": row[key]} for row in rows if key in row]
    return max(evaluations, key=lambda evaluation: evaluation["success"], default=None)


def list_scores(rows: Sequence[MetricsRow]) -> list[MetricsRow]:
    """Return each evaluation's zero-skill success, interval and task count."""
    return [
        {
            "success": row["zero_skill/success"],
            "low": row["zero_skill/low"],
            "high": row["zero_skill/high"],
            "tasks": row["zero_skill/known"],
        }
        for row in rows
        if "zero_skill/success" in row
    ]


def has_success(rows: Sequence[MetricsRow]) -> bool:
    return any(row.get("train/success") or row.get("zero_skill/success") for row in rows)


def summarize_run(rows: Sequence[MetricsRow], lifecycle: SkillLifecycle) -> MetricsRow:
    """Return the totals of a run, with the keys of `summary.json`."""

    def collect_values(*keys: str) -> list[Any]:
        return [row[key] for row in rows for key in keys if key in row]

    def count_skills_ever(outcome: State | Reason) -> int:
        decisions = lifecycle.decisions
        return len({decision.card.name for decision in decisions if outcome in (decision.state, decision.reason)})

    scores = collect_values("zero_skill/success") or [None]
    depths = collect_values("train/max_depth", "zero_skill/max_depth")
    successful_depths = collect_values("train/max_successful_depth", "zero_skill/max_successful_depth")
    return {
        "cycles": rows[-1]["cycle"],
        "skipped_updates": len(collect_values("update/skipped")),
        "rollouts": sum(map(count_rollouts, rows)),
        "max_depth": max(depths, default=0),
        "max_successful_depth": max(successful_depths, default=None),
        "zero_skill_success": {"first": scores[0], "last": scores[-1]},
        "best": find_best_evaluation(rows),
        "skills": {
            "distilled": count_skills_ever(Reason.DISTILLED),
            "admitted": count_skills_ever(Reason.HELPS),
            "withdrawn": count_skills_ever(State.WITHDRAWN),
            "absorbed": count_skills_ever(Reason.ABSORBED),
            "in_use": len(lifecycle.cards_in_use),
        },
    }
