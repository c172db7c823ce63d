"""Rolls out trees concurrently. Every request gives a tree: scored, or unscored with the outage that caused it."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from orchestrator.agent.chat import BaseChatRenderer
from orchestrator.agent.prompts import Prompts
from orchestrator.config import Limits, RolloutConfig
from orchestrator.errors import Outage, ToolError, UsageError
from orchestrator.inference.sampler import Sampler
from orchestrator.inference.worker_pool import WorkerPool
from orchestrator.rollout.node import NodeRunner, ProgressCallback, TreeState
from orchestrator.rollout.scheduler import LockstepScheduler, Scheduler
from orchestrator.rollout.scoring import NodeScorer
from orchestrator.sandbox.protocol import Sandbox
from orchestrator.tasks.family_calls import attribute_errors_to_task
from orchestrator.tasks.protocol import Environment, Episode
from orchestrator.types import Arm, JsonValue, Node, NodePath, Step, StopReason, Task, Tree
from skills.cards import Card
from skills.retrieval import SkillSnapshot


@dataclass(frozen=True)
class RolloutRequest:
    """The inputs of one tree's rollout."""

    task: Task
    seed: int
    temperature: float = 1.0
    snapshot: SkillSnapshot = field(default_factory=SkillSnapshot)
    hidden_skills: frozenset[str] = frozenset()
    """The candidate skills to hide. A node that retrieves one gets no replacement."""
    posed_episode: Episode | None = None
    """A user's goal, which replaces the task's episode. Its nodes are not scored."""
    on_progress: ProgressCallback | None = None
    first_reply: str = ""
    """The reply with which the root starts, without sampling. It has no log-probabilities to train on."""


@dataclass(frozen=True)
class Agent:
    """A policy, with the components and settings that its rollouts need."""

    families: Mapping[str, Environment]
    """Keyed by `Task.family`."""
    chat: BaseChatRenderer
    sampler: Sampler
    sandbox: Sandbox
    limits: Limits
    config: RolloutConfig
    worker_pool: WorkerPool = field(default_factory=WorkerPool)
    scorer: NodeScorer = field(default_factory=NodeScorer)
    prompts: Prompts = field(default_factory=Prompts)

    def format_system(self, family_name: str) -> str:
        """Return the system prompt for the tasks of `family_name`."""
        family = self.families[family_name]
        return self.prompts.format_system(
            self.config,
            guide_key=family.guide_key,
            tool_guide=family.tool_guide,
            may_delegate=self.limits.max_depth > 0,
            packages=self.sandbox.packages,
            workers=self.worker_pool.worker_descriptions,
        )

    def roll_out(self, requests: Sequence[RolloutRequest]) -> list[Tree]:
        """Generate one tree for each request, in lockstep."""
        return asyncio.run(self.roll_out_async(requests))

    async def roll_out_async(self, requests: Sequence[RolloutRequest]) -> list[Tree]:
        scheduler = LockstepScheduler(self.sampler, self.config.concurrency)
        rollouts = [
            scheduler.spawn_node(self.generate_tree(tree_index, request, scheduler))
            for tree_index, request in enumerate(requests)
        ]
        try:
            await scheduler.run_rounds()
            return [rollout.result() for rollout in rollouts]
        finally:
            for rollout in rollouts:
                rollout.cancel()
            await asyncio.gather(*rollouts, return_exceptions=True)

    def check_prompts_fit(self, trees: Sequence[Tree]) -> None:
        """Raise `UsageError` if no root's prompt fits the context. If only some do not fit, only their tasks fail."""
        if trees and all(map(_has_oversized_prompt, trees)):
            min_token_count = min(len(tree.nodes[0].tokens) for tree in trees)
            raise UsageError(
                f"no prompt fits the context: the shortest has {min_token_count} tokens, "
                f"and limits.context_tokens or the model allows {self.limits.context_tokens}"
            )

    async def generate_tree(self, tree_index: int, request: RolloutRequest, scheduler: Scheduler) -> Tree:
        task = request.task
        family = self.families[task.family]
        retrieved_skills: set[str] = set()

        def retrieve_skills(goal: str) -> list[Card]:
            cards = request.snapshot.retrieve_cards(goal, task.family, task.level)
            retrieved_skills.update(card.name for card in cards)
            return [card for card in cards if card.name not in request.hidden_skills]

        async def score_node(path: NodePath, episode: Episode, value: JsonValue, steps: Sequence[Step]) -> float | None:
            if request.posed_episode:
                return None
            if path:
                return await self.scorer.score_child(episode, value, steps)
            return await self.scorer.score_root(episode, value, lambda: family.reference(task))

        state = TreeState(
            index=tree_index,
            seed=request.seed,
            temperature=request.temperature,
            system_prompt=self.format_system(task.family),
            prompts=self.prompts,
            retrieve_skills=retrieve_skills,
            score_node=score_node,
            on_progress=request.on_progress,
            chat=self.chat,
            limits=self.limits,
            sandbox=self.sandbox,
            worker_pool=self.worker_pool,
            scheduler=scheduler,
            first_reply=request.first_reply,
        )
        outage = await _run_root(state, family, request)
        nodes = sorted(state.nodes, key=lambda node: node.path)
        resolved_nodes = tuple(_resolve_success(node, nodes[0], outage) for node in nodes)
        arm = Arm.HIDDEN if request.hidden_skills else Arm.SHOWN
        return Tree(arm, resolved_nodes, frozenset(retrieved_skills), outage, request.hidden_skills)


async def _run_root(state: TreeState, family: Environment, request: RolloutRequest) -> str | None:
    """Run the root node in its episode. Return the text of the outage that ended the tree, if there was one."""
    try:
        with attribute_errors_to_task():
            episode = request.posed_episode or family.start(request.task)
        try:
            await NodeRunner(state, (), episode, episode.context).run_node()
        finally:
            with attribute_errors_to_task():
                episode.close()
    except Outage as error:
        return str(error)
    except ToolError as error:  # It comes from `family.start`, which no cell calls.
        return f"task: {error}"
    return None


def _resolve_success(node: Node, root: Node, outage: str | None) -> Node:
    """Return `node` with its final success.

    An outage may have affected any node, so it leaves all of them unscored. A finished child that has no score takes
    the root's success.
    """
    if outage:
        return replace(node, success=None)
    if node.success is None and node.stop_reason is StopReason.FINISHED:
        return replace(node, success=root.success)
    return node


def _has_oversized_prompt(tree: Tree) -> bool:
    if not tree.nodes:
        return False
    root = tree.nodes[0]
    return root.stop_reason is StopReason.CONTEXT_LIMIT and not root.steps
