"""The agent loop of one node: sample a reply, run its cell, append the output, and repeat. Subagents are nodes too.

A node accesses its tree's shared state only after `Scheduler.wait_for_turn`, and no child outlives its parent's cell.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from orchestrator.agent.cells import Cell
from orchestrator.agent.chat import BaseChatRenderer
from orchestrator.agent.prompts import Prompts
from orchestrator.agent.replies import StatedAnswer
from orchestrator.config import Limits
from orchestrator.errors import ContextOverflow, ToolError
from orchestrator.inference.sampler import Completion, SamplingRequest
from orchestrator.inference.worker_pool import WorkerPool
from orchestrator.rollout.repl import LimitedRepl
from orchestrator.rollout.scheduler import Scheduler, SchedulerEvent
from orchestrator.sandbox.protocol import (
    CallResult,
    CellResult,
    ReplCrashError,
    Sandbox,
    SubagentLaunch,
    SubagentWait,
    ToolCall,
)
from orchestrator.seeds import derive_seed
from orchestrator.tasks.family_calls import attribute_errors_to_policy, maybe_await
from orchestrator.tasks.protocol import Episode
from orchestrator.types import SCORE_ERROR_PREFIX, JsonValue, Node, NodePath, Step, StopReason
from skills.cards import Card

_MAX_CHARS_PER_TOKEN = 8
"""An upper bound for real text, by which an oversized goal is rejected without tokenizing it."""
_WORKER_TOOL = "ask"


type ProgressCallback = Callable[[NodePath, str, Step | None], None]
"""Receives a node's path and goal: with None when the node starts, and then with each step."""


@dataclass
class TreeState:
    """The settings, budgets and results that the nodes of one tree share."""

    index: int
    seed: int
    temperature: float
    system_prompt: str
    prompts: Prompts
    retrieve_skills: Callable[[str], Sequence[Card]]
    score_node: Callable[[NodePath, Episode, JsonValue, Sequence[Step]], Awaitable[float | None]]
    on_progress: ProgressCallback | None
    chat: BaseChatRenderer
    limits: Limits
    sandbox: Sandbox
    worker_pool: WorkerPool
    scheduler: Scheduler
    first_reply: str = ""
    nodes: list[Node] = field(default_factory=list)
    """The records of the nodes that have ended."""
    node_count: int = 1
    """The root and all children launched so far."""
    spent_tokens: int = 0


@dataclass
class _History:
    """A node's conversation. It is append-only."""

    tokens: list[int]
    messages: list[str]
    """The skills and the goal, then alternating replies and outputs, as a scripted policy reads them."""
    turns: list[str]
    """`messages` as a model reads them, with labelled outputs."""
    skill_text: str
    skill_names: tuple[str, ...]
    skill_span: tuple[int, int]

    def append_turn(self, tokens: Sequence[int], message: str, turn: str) -> None:
        self.tokens += tokens
        self.messages.append(message)
        self.turns.append(turn)


class NodeRunner:
    """Runs one node, and is the `CellHost` of its cells."""

    def __init__(
        self,
        tree: TreeState,
        path: NodePath,
        episode: Episode,
        context: JsonValue,
        parent_history: _History | None = None,
    ) -> None:
        """`parent_history` is given if the node inherits it. It ends with the reply that launched the node."""
        self._tree = tree
        self._path = path
        self._episode = episode
        self._context = context
        self._parent_history = parent_history
        self._key = (tree.index, *path)
        is_at_depth_limit = bool(path) and len(path) == tree.limits.max_depth
        self._goal_prompt = tree.prompts.format_goal(episode.goal, context, is_at_depth_limit)
        self._history: _History
        self._steps: list[Step] = []
        self._worker_cost = 0.0
        self._children: dict[int, asyncio.Task[JsonValue]] = {}
        """Keyed by `SubagentLaunch.id`."""
        self._next_child_index = 0
        self._child_ended = SchedulerEvent(tree.scheduler)
        tool_names = list(episode.tools)
        if tree.worker_pool.workers:
            tool_names.append(_WORKER_TOOL)
        self._repl = LimitedRepl(
            sandbox=tree.sandbox,
            limits=tree.limits,
            cpu_slots=tree.scheduler.cpu_slots,
            tools=tool_names,
            context=context,
            seed=derive_seed(tree.seed, path),
        )

    async def run_node(self) -> JsonValue:
        """Run until the node stops, add its record to the tree, and return the value that its parent receives."""
        goal = self._episode.goal
        await self._tree.scheduler.wait_for_admission(self._key)
        self._report_progress(None)
        history = self._history = self._create_history()
        prompt_turns = (history.turns[0].removeprefix(history.skill_text), *history.turns[1:])
        stop_reason = StopReason.ABORTED
        value = success = None
        try:
            loop_stop_reason, value = await self._run_steps()
            self._repl.close()
            success = await self._score_answer(value) if loop_stop_reason is StopReason.FINISHED else 0.0
            stop_reason = loop_stop_reason  # A node that is cancelled during scoring stays ABORTED.
        finally:
            self._repl.close()
            await self._cancel_children(list(self._children))
            tokens = history.tokens[: self._steps[-1].end] if self._steps else history.tokens
            node = Node(
                path=self._path,
                goal=goal,
                tokens=tuple(tokens),
                steps=tuple(self._steps),
                skills=history.skill_names,
                skill_span=history.skill_span,
                stop_reason=stop_reason,
                success=success,
                value=value,
                cost=self._worker_cost,
                prompt_turns=prompt_turns,
            )
            self._tree.nodes.append(node)
        return value if stop_reason is StopReason.FINISHED else self._tree.prompts.format_child_failure(stop_reason)

    def _create_history(self) -> _History:
        tree = self._tree
        goal = self._goal_prompt
        if parent := self._parent_history:
            history = replace(parent, tokens=[*parent.tokens], messages=[*parent.messages], turns=[*parent.turns])
            history.append_turn(tree.chat.render_observation(history.tokens[-1], goal), message=goal, turn=goal)
            return history
        cards = tree.retrieve_skills(self._episode.goal)
        card_texts = [tree.prompts.format_skill(card) for card in cards]
        prompt, skill_span = tree.chat.render_prompt(tree.system_prompt, card_texts, goal)
        skill_text = "".join(card_texts)
        return _History(
            tokens=list(prompt),
            messages=[skill_text + goal],
            turns=[skill_text + goal],
            skill_text=skill_text,
            skill_names=tuple(card.name for card in cards),
            skill_span=skill_span,
        )

    async def _run_steps(self) -> tuple[StopReason, JsonValue]:
        """Take steps until the node finishes or reaches a limit. Return the stop reason and the node's answer."""
        tree = self._tree
        history = self._history
        previous_code_and_output = None
        for step_index in range(tree.limits.steps):
            if len(history.tokens) >= tree.limits.context_tokens:
                return StopReason.CONTEXT_LIMIT, None
            if tree.spent_tokens >= tree.limits.tree_tokens:
                return StopReason.TOKEN_LIMIT, None
            try:
                completion = await self._get_completion(step_index)
            except ContextOverflow:
                if step_index == 0 and not self._path:  # The root's goal does not fit, which the policy did not cause.
                    raise
                return StopReason.CONTEXT_LIMIT, None
            action, result = await self._run_step(completion)
            if result.finished:
                return StopReason.FINISHED, result.value

            output = self._steps[-1].output
            observation = tree.prompts.format_observation(output)
            code_and_output = (action.code, output) if isinstance(action, Cell) else None
            if code_and_output is not None and code_and_output == previous_code_and_output:
                observation += tree.prompts.repeat_note
            previous_code_and_output = code_and_output
            observation_tokens = tree.chat.render_observation(completion.tokens[-1], observation)
            history.append_turn(observation_tokens, message=output, turn=observation)
        return StopReason.STEP_LIMIT, None

    async def _get_completion(self, step_index: int) -> Completion:
        """Sample the next reply, unless it is the root's first and the tree's request fixes it."""
        request = self._build_request(step_index)
        if step_index or self._path or not self._tree.first_reply:
            return await self._tree.scheduler.sample_completion(self._key, request)
        fixed_reply = self._tree.chat.encode_reply(self._tree.first_reply)
        tokens = fixed_reply[: request.max_tokens]
        return Completion(tokens, logprobs=(0.0,) * len(tokens), truncated=len(tokens) < len(fixed_reply))

    def _build_request(self, step_index: int) -> SamplingRequest:
        tree = self._tree
        max_tokens = tree.limits.reply_tokens
        if tree.chat.uses_reasoning:
            max_tokens += tree.limits.reasoning_tokens
        return SamplingRequest(
            prompt=self._history.tokens,
            messages=self._history.messages,
            seed=derive_seed(tree.seed, self._path, step_index),
            max_tokens=min(max_tokens, tree.limits.context_tokens - len(self._history.tokens)),
            temperature=tree.temperature,
            tree_index=tree.index,
            system_prompt=tree.system_prompt,
            turns=self._history.turns,
        )

    async def _run_step(self, completion: Completion) -> tuple[Cell | StatedAnswer | None, CellResult]:
        """Append `completion` to the history, run its action and record the step. Return the action and its result."""
        tree = self._tree
        tree.spent_tokens += len(completion.tokens)
        reply = tree.chat.decode(completion.tokens)
        reply_start = len(self._history.tokens)
        self._history.append_turn(completion.tokens, message=reply, turn=reply)

        action = tree.chat.parser.parse_action(reply, completion.truncated)
        result = await self._run_action(action, completion.truncated)
        await tree.scheduler.wait_for_turn(self._key)
        await self._cancel_children(list(self._children))

        tokens = completion.tokens
        action_offset = tree.chat.count_tokens_before(tokens, action.start) if action else len(tokens)
        step = Step(
            start=reply_start,
            cell_start=reply_start + action_offset,
            logprobs=completion.logprobs,
            weight_version=completion.weight_version,
            reply=reply,
            output=result.output.rstrip() or tree.prompts.no_output,
            raised=result.raised,
            truncated=completion.truncated,
        )
        self._steps.append(step)
        self._report_progress(step)
        return action, result

    async def _run_action(self, action: Cell | StatedAnswer | None, truncated: bool) -> CellResult:
        match action:
            case Cell():
                return await self._repl.run_cell(action.code, self)
            case StatedAnswer():
                return CellResult("", finished=True, value=action.value)
        return CellResult(self._tree.prompts.truncated if truncated else self._tree.prompts.no_cell, raised=True)

    async def _score_answer(self, value: JsonValue) -> float | None:
        """Score `value`. If the score function raises, return 0 and append the exception to the last step's output."""
        try:
            return await self._tree.score_node(self._path, self._episode, value, self._steps)
        except ToolError as error:
            last_step = self._steps[-1]
            note = f"{SCORE_ERROR_PREFIX}{error}"[: self._tree.limits.output_chars]
            self._steps[-1] = replace(last_step, output=f"{last_step.output}\n{note}")
            return 0.0

    def _report_progress(self, step: Step | None) -> None:
        if self._tree.on_progress:
            self._tree.on_progress(self._path, self._episode.goal, step)

    async def handle_call(self, call: ToolCall) -> CallResult:
        await self._tree.scheduler.wait_for_turn(self._key)
        is_worker_call = call.name == _WORKER_TOOL and bool(self._tree.worker_pool.workers)
        try:
            tool = self._ask_worker if is_worker_call else self._episode.tools.get(call.name)
            if tool is None:
                raise ToolError(f"there is no tool named {call.name!r}")
            with attribute_errors_to_policy():
                return CallResult(await maybe_await(tool(*call.args, **call.kwargs)))
        except ToolError as error:
            return CallResult(error=f"{call.name}: {error}")

    async def _ask_worker(self, /, *args: JsonValue, **kwargs: JsonValue) -> str:
        """Return a worker's reply. Its tokens count against `limits.tree_tokens`, which bounds a loop of requests."""
        tree = self._tree
        if tree.spent_tokens >= tree.limits.tree_tokens:
            raise ToolError("the tree has used its tokens")
        response, cost = await tree.worker_pool.ask_worker(*args, **kwargs)
        await tree.scheduler.wait_for_turn(self._key)
        tree.spent_tokens += response.token_count
        self._worker_cost += cost
        return response.text

    async def handle_wait(self, wait: SubagentWait) -> Mapping[int, CallResult]:
        """Launch and cancel the children that `wait` lists. Return once a result is available or no child is left."""
        await self._tree.scheduler.wait_for_turn(self._key)
        results = {}
        cancelled_ids = set(wait.cancelled)
        for launch in wait.launched:
            if launch.id in self._children:
                raise ReplCrashError("the cell sent a malformed message")
            if launch.id in cancelled_ids:
                continue
            try:
                self._launch_child(launch)
            except ToolError as error:
                results[launch.id] = CallResult(error=f"launch_subagent: {error}")
        await self._cancel_children([launch_id for launch_id in self._children if launch_id in cancelled_ids])
        while self._children and not results:
            await self._child_ended.wait()
            await self._tree.scheduler.wait_for_turn(self._key)
            self._child_ended.clear()
            ended_ids = [launch_id for launch_id, child in self._children.items() if child.done()]
            for launch_id in ended_ids:
                results[launch_id] = CallResult(self._children.pop(launch_id).result())
        return results

    def _launch_child(self, launch: SubagentLaunch) -> None:
        tree = self._tree
        if len(self._path) >= tree.limits.max_depth:
            raise ToolError("this is the greatest depth; do the work here")
        if tree.node_count >= tree.limits.tree_nodes:
            raise ToolError(f"the tree has used its {tree.limits.tree_nodes} nodes")
        with attribute_errors_to_policy():
            episode = self._episode.delegate(launch.goal, launch.context)
        if len(episode.goal) > _MAX_CHARS_PER_TOKEN * tree.limits.context_tokens:
            raise ToolError("the goal is too long; pass data as context")
        is_same_task = episode.goal == self._episode.goal and launch.context == self._context
        if is_same_task and tree.prompts.same_goal:
            raise ToolError(tree.prompts.same_goal)
        # The child may copy the history later: it is unchanged while the cell runs, and no child outlives the cell.
        inherited_history = self._history if launch.inherit else None
        child = NodeRunner(tree, (*self._path, self._next_child_index), episode, launch.context, inherited_history)
        tree.node_count += 1
        self._next_child_index += 1
        self._children[launch.id] = tree.scheduler.spawn_node(child.run_node(), self._child_ended)

    async def _cancel_children(self, launch_ids: Sequence[int]) -> None:
        """Cancel the children and wait for them to end. Raise the first exception other than the cancellation."""
        if not launch_ids:
            return
        children = [self._children.pop(launch_id) for launch_id in launch_ids]
        for child in children:
            child.cancel()
        for outcome in await asyncio.gather(*children, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome
