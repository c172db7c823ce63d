"""Runs the real planner and skill lifecycle on simulated rollouts. The `withdrawal` benchmark also uses this module."""

import functools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from orchestrator.config import Config
from orchestrator.curriculum.contrasts import compute_contrasts
from orchestrator.curriculum.planner import Planner
from orchestrator.rollout.dispatcher import GroupSpec
from orchestrator.rollout.tree import RolloutRequest
from orchestrator.tasks.pool import TaskPool
from orchestrator.types import Arm, Group, Node, StopReason, Task, Tree
from proposer.bayes import BayesProposer
from skills.cards import Card, Decision, Reason, State
from skills.lifecycle import SkillLifecycle
from skills.retrieval import SkillSnapshot

SKILL_NAMES = [f"s{index}" for index in range(30)]
USEFUL_SKILL_NAMES = SKILL_NAMES[1::2]
USELESS_SKILL_NAMES = SKILL_NAMES[::2]
GROUPS_PER_CYCLE = 16
_FAMILY_NAME = "simulated"
_TASKS_PER_SKILL = 100
_BASE_SUCCESS_RATE = 0.4
_SUCCESS_RATE_WITH_USEFUL_SKILL = 0.8
_SUCCESS_RATE_AFTER_ABSORPTION = 0.95

type SuccessModel = Callable[[Task, frozenset[str]], float]
"""Maps a task and the names of the skills that a tree is shown to its probability of success."""


@dataclass
class SimulatedFamily:
    """A task's goal lists the names of the skills that it retrieves, and its data is the name of its own skill."""

    train: Sequence[Task]
    heldout: Sequence[Task] = ()
    name: str = _FAMILY_NAME


def create_task(index: int, skill_names: Sequence[str]) -> Task:
    """Return a task that retrieves `skill_names`, the first of which is its own skill."""
    return Task(str(index), _FAMILY_NAME, "all", " ".join(skill_names), skill_names[0])


def create_library_tasks(skills_per_task: int) -> list[Task]:
    """Return 100 tasks for each skill. Each also retrieves `skills_per_task` - 1 other skills, drawn uniformly."""
    rng = random.Random(0)
    tasks = []
    for index, name in enumerate(SKILL_NAMES * _TASKS_PER_SKILL):
        other_names = rng.sample([other for other in SKILL_NAMES if other != name], skills_per_task - 1)
        tasks.append(create_task(index, [name, *other_names]))
    return tasks


def get_trial_success_rate(task: Task, shown_skills: frozenset[str]) -> float:
    """A useful skill raises the success rate of its own tasks from 0.4 to 0.8. No skill has any other effect."""
    is_helped = task.data in shown_skills and task.data in USEFUL_SKILL_NAMES
    return _SUCCESS_RATE_WITH_USEFUL_SKILL if is_helped else _BASE_SUCCESS_RATE


def get_absorbed_success_rate(task: Task, shown_skills: frozenset[str]) -> float:
    return _SUCCESS_RATE_AFTER_ABSORPTION


def create_seeded_lifecycle(config: Config, state: State, skill_names: Iterable[str]) -> SkillLifecycle:
    """Return a lifecycle with a skill in `state` for each of `skill_names`."""
    cards = [Card(name, name, "Do it.", "", _FAMILY_NAME) for name in skill_names]
    return SkillLifecycle(config.skills, [Decision(card, state, Reason.SEEDED, 0) for card in cards])


def simulate_cycles(
    config: Config, lifecycle: SkillLifecycle, tasks: Sequence[Task], get_success_rate: SuccessModel, seed: int
) -> Iterator[list[Group]]:
    """Yield the groups of each cycle, without end, after they have updated `lifecycle`."""
    config = replace(config, seed=seed)
    pool = TaskPool([SimulatedFamily(tasks)])
    create_snapshot = functools.partial(SkillSnapshot, max_cards=config.skills.per_node)
    planner = Planner(pool, BayesProposer(pool, config.proposer), lifecycle, config, create_snapshot)
    cycle = 0
    while True:
        cycle += 1
        earlier_decision_count = len(lifecycle.decisions)
        groups = [_simulate_group(spec, get_success_rate) for spec in planner.plan_groups(cycle, 0, GROUPS_PER_CYCLE)]
        lifecycle.add_evidence(cycle, compute_contrasts(groups))
        planner.update_proposer(groups, lifecycle.decisions[earlier_decision_count:])
        yield groups


def _simulate_group(spec: GroupSpec, get_success_rate: SuccessModel) -> Group:
    trees = tuple(_simulate_tree(request, get_success_rate) for request in spec.requests)
    return Group(spec.task, spec.candidate, trees, launch_cycle=spec.cycle, task_index=spec.task_index)


def _simulate_tree(request: RolloutRequest, get_success_rate: SuccessModel) -> Tree:
    task = request.task
    retrieved_skills = frozenset(card.name for card in request.snapshot.retrieve_cards(task.goal, task.family, "all"))
    success_rate = get_success_rate(task, retrieved_skills - request.hidden_skills)
    return create_tree(retrieved_skills, request.hidden_skills, random.Random(request.seed).random() < success_rate)


@functools.lru_cache(maxsize=1024)
def create_tree(retrieved_skills: frozenset[str], hidden_skills: frozenset[str], is_success: bool) -> Tree:
    root = Node((), "", (), (), (), (0, 0), StopReason.FINISHED, float(is_success))
    return Tree(Arm.HIDDEN if hidden_skills else Arm.SHOWN, (root,), retrieved_skills, hidden_skills=hidden_skills)
