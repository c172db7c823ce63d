"""All text that the host shows a policy. Runs and exports store it, so changing a default does not affect them."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator.agent.examples import EXAMPLES
from orchestrator.config import RolloutConfig
from orchestrator.types import JsonValue, StopReason
from skills.cards import Card

NO_CELL_PREFIX = "No cell ran."
"""The prefix of every format reminder. It identifies the stored steps that ran no cell."""
_PREVIEW_CHARS = 120


@dataclass(frozen=True)
class Prompts:
    """The prompt templates of one policy. `orchestrator.storage.prompts` stores them in prompts.json and agent.json."""

    instructions: str = (
        "You solve tasks in a Python REPL. In each reply, think briefly, then write one ```python block and stop. "
        "The block runs, and the next message shows what it printed. Variables persist. "
        "Call finish(value) in a block to submit your answer."
    )
    packages_note: str = " You can import the standard library and {packages}."
    packages: Sequence[str] = ("numpy", "pandas", "sympy", "sqlite3")
    delegation_note: str = (
        " For a large task, `await launch_subagent(goal, context=None)` gives a part of it to a copy of you with a "
        "fresh context, and returns its value. asyncio.gather runs several at once."
    )
    inherit_note: str = " With inherit=True the copy also sees this conversation."
    examples: Mapping[str, str] = field(default_factory=lambda: EXAMPLES)
    """Keyed by `Family.guide_key`. The key "" is the default for all other families."""
    tool_guides: Mapping[str, str] = field(default_factory=dict)
    """Keyed by `Family.guide_key`. The default for an unlisted family is its `tool_guide`."""
    workers_note: str = "ask(name, prompt) returns the reply of one of these:"
    skill: str = "Skill {name}. When: {when} Do: {do}{pitfall}\n"
    skill_pitfall: str = " Avoid: {pitfall}"
    context_note: str = "The variable `context` holds a {type}{length}."
    context_length: str = " of length {length}"
    context_preview: str = " It begins: {preview}"
    depth_limit_note: str = "Do this yourself: you cannot launch a subagent."
    """Follows the goal of a child at `limits.max_depth`, because the shared system prompt describes delegation."""
    same_goal: str = "that is your own whole goal; work on it yourself, or delegate a smaller part"
    """The error for launching a child with its parent's goal and context, which would recurse. "" allows the launch."""
    output: str = "Output:\n{output}"
    repeat_note: str = (
        "\nYou ran that same cell before. Call finish(value) if you have the answer, or try something else."
    )
    """Follows the output of a step that repeats the previous step. Without it, greedy decoding loops indefinitely."""
    no_output: str = "(no output)"
    no_cell: str = (
        f"{NO_CELL_PREFIX} Reply with one Python block. To submit your answer:\n```python\nfinish(answer)\n```"
    )
    truncated: str = f"{NO_CELL_PREFIX} Your reply was cut off at its length limit. Write one short ```python block."
    child_failure: str = "[the subagent ran {ending}]"
    tags_only: bool = False
    """Selects the protocol of format 1: only `<python>` tags are actions, and reasoning has no separate budget."""
    template_args: Mapping[str, Any] = field(default_factory=lambda: {"enable_thinking": False})
    """Defaults of `model.template_args`."""
    template_date: str | None = None
    """The ISO date that the chat template receives as the current date."""

    def format_system(
        self,
        config: RolloutConfig,
        *,
        guide_key: str,
        tool_guide: str,
        may_delegate: bool,
        packages: Sequence[str] = (),
        workers: str = "",
    ) -> str:
        """Return the system prompt. `packages` are importable in cells, and `workers` has one line for each worker."""
        instructions = config.instructions
        example = ""
        if instructions is None:
            instructions = self.format_instructions(may_delegate, config.mention_inherit, packages)
            example = self.examples.get(guide_key, self.examples.get("", ""))
        parts = (
            instructions,
            self.tool_guides.get(guide_key, tool_guide),
            self.workers_note + workers if workers else "",
            example,
        )
        return "\n".join(part for part in parts if part)

    def format_instructions(self, may_delegate: bool, mention_inherit: bool, packages: Sequence[str] = ()) -> str:
        text = self.instructions
        if named_packages := [name for name in self.packages if name in packages]:
            text += self.packages_note.format(packages=", ".join(named_packages))
        if may_delegate:
            text += self.delegation_note
        if may_delegate and mention_inherit:
            text += self.inherit_note
        return text

    def format_skill(self, card: Card) -> str:
        pitfall = self.skill_pitfall.format(pitfall=card.pitfall) if card.pitfall else ""
        return self.skill.format(name=card.name, when=card.when, do=card.do, pitfall=pitfall)

    def format_goal(self, goal: str, context: JsonValue, at_depth_limit: bool = False) -> str:
        if at_depth_limit and self.depth_limit_note:
            return f"{self.format_goal(goal, context)}\n{self.depth_limit_note}"
        if context is None:
            return goal
        length = self.context_length.format(length=len(context)) if isinstance(context, str | list | dict) else ""
        note = self.context_note.format(type=type(context).__name__, length=length)
        if self.context_preview and length:
            note += self.context_preview.format(preview=_format_preview(context))
        return f"{goal}\n{note}"

    def format_observation(self, output: str) -> str:
        """Label a cell's output. A format reminder is a message from the host, and is returned unlabelled."""
        return output if output in (self.no_cell, self.truncated) else self.output.format(output=output)

    def format_child_failure(self, stop_reason: StopReason) -> str:
        return self.child_failure.format(ending=stop_reason)


def build_default_prompts(config: RolloutConfig) -> Prompts:
    """Return the prompts of a new policy. Custom `rollout.instructions` also disable the built-in notes."""
    prompts = Prompts(template_date=datetime.date.today().isoformat())
    if config.instructions is not None:
        prompts = replace(prompts, context_preview="", depth_limit_note="", same_goal="", repeat_note="")
    if config.instructions == "":  # Without instructions, labels and advice only cost tokens.
        reminder = f"{NO_CELL_PREFIX} Write one between <python> and </python>."
        prompts = replace(prompts, output="{output}", no_cell=reminder, truncated=reminder)
    return prompts


def _format_preview(context: str | list[JsonValue] | dict[str, JsonValue]) -> str:
    text = repr(context if isinstance(context, dict) else context[:_PREVIEW_CHARS])
    return text if len(text) <= _PREVIEW_CHARS else f"{text[:_PREVIEW_CHARS]}..."
