"""Generates SFT demonstrations by running each family's scripted policy."""

import random

from orchestrator.agent.chat import ChatRenderer
from orchestrator.config import Limits
from orchestrator.errors import Outage, UsageError
from orchestrator.rollout.tree import RolloutRequest
from orchestrator.seeds import derive_seed
from orchestrator.tasks.family_calls import attribute_errors_to_task
from orchestrator.tasks.protocol import Family
from orchestrator.tasks.table import TaskTable
from orchestrator.types import Node, StopReason, Tree
from orchestrator.warm_start.inputs import WarmStartInputs
from orchestrator.warm_start.traces import IGNORED_LABEL, SftSample
from skills.retrieval import SkillSnapshot


def build_scripted_samples(inputs: WarmStartInputs, chat: ChatRenderer) -> tuple[list[SftSample], set[int]]:
    """Return an SFT sample for each finished node of `warm_start.trees` trees, and the digests of their tasks."""
    inputs.terminal.report_progress("warm start: running the scripted policy")
    nodes, task_digests = run_scripted_policy(inputs, chat, inputs.config.limits, inputs.config.warm_start.trees)
    if not nodes:
        raise UsageError("the warm start has nothing to imitate: no scripted node finished within the limits")
    return [_build_node_sample(node, chat) for node in nodes], task_digests


def run_scripted_policy(
    inputs: WarmStartInputs, chat: ChatRenderer, limits: Limits, tree_count: int
) -> tuple[list[Node], set[int]]:
    """Generate `tree_count` trees, split evenly over the families, and return the finished nodes and task digests.

    The digests cover the lessons that are training tasks, and not those that a family generates only for SFT.
    """
    config = inputs.config
    families = inputs.pool.families
    trees: list[Tree] = []
    task_digests: set[int] = set()
    for family_index, family in enumerate(families.values()):
        requests = []
        for tree_index in range(family_index, tree_count, len(families)):
            seed = derive_seed(config.seed, "lesson", tree_index)
            task, cards = family.lesson(random.Random(seed))
            requests.append(RolloutRequest(task, seed, snapshot=SkillSnapshot(cards, config.skills.per_node)))
        if isinstance(family.train, TaskTable) or type(family).lesson is Family.lesson:
            task_digests.update(request.task.digest() for request in requests)
        scripts = [attribute_errors_to_task()(family.teacher(request.task)) for request in requests]
        trees += inputs.build_scripted_agent(chat, limits, scripts).roll_out(requests)
    for tree in trees:
        if tree.outage:
            raise Outage(
                "warm start", f"the scripted policy failed, perhaps because a limit is too low ({tree.outage})"
            )
    return [node for tree in trees for node in tree.nodes if node.stop_reason is StopReason.FINISHED], task_digests


def _build_node_sample(node: Node, chat: ChatRenderer) -> SftSample:
    labels = [IGNORED_LABEL] * len(node.tokens)
    for step in node.steps:
        labels[step.start : step.end] = node.tokens[step.start : step.end]
    if chat.end_of_turn_token is None or chat.is_reply_complete(node.tokens[node.steps[-1].start :]):
        return SftSample(node.tokens, labels)
    # A stated answer has no closing delimiter, so the model must learn to end its turn after it.
    return SftSample((*node.tokens, chat.end_of_turn_token), [*labels, chat.end_of_turn_token])
