"""The two scripted policies for the warm starts of `recursion`. They differ only in how they get missing ingredients.

A tiny model can neither do the arithmetic nor remember a stack of goals, so both policies keep those in the REPL. The
model only has to copy its goal, and to choose an action at each step.
"""

import random
import re
from collections.abc import Sequence

from orchestrator.agent.cells import cell
from orchestrator.tasks.textcraft import TextCraft

# The model is trained to generate these cells within a small token limit, so they are terse.
_DEFINE_ATTEMPT_CODE = """lack = []
def attempt():
    x, n = todo[-1]
    r, size = get_info([x])[0]['recipes'][0].values()
    k = -(-n // size)
    said = craft({a: b * k for a, b in r.items()}, (x, k * size))
    lack[:] = eval(said[26:]).items() if 'lacks' in said else []
    lack or todo.pop() and todo or finish()
    return said
"""
_PUSH_SUBGOAL_CODE = "todo += lack[:1]\n"
_DELEGATE_CODE = "await asyncio.gather(*[launch_subagent({a: b}) for a, b in lack])\n"


class Single(TextCraft):
    """Crafts the first missing ingredient itself, and then returns to the item that needed it."""

    tool_guide = ""
    delegation_probability = 0.0

    def script(self, messages: Sequence[str], rng: random.Random) -> str:
        if len(messages) == 1:
            targets = [(item, int(count)) for count, item in re.findall(r"(\d+)x ([^\s,]+)", messages[0])]
            return cell(f"todo = {targets}\n{_DEFINE_ATTEMPT_CODE}attempt()")
        should_delegate = rng.random() < self.delegation_probability
        if "lacks" not in messages[-1]:
            return cell("attempt()")
        recovery_code = _DELEGATE_CODE if should_delegate else _PUSH_SUBGOAL_CODE
        return cell(f"{recovery_code}attempt()")


class Recursive(Single):
    """Occasionally delegates each missing ingredient to a child. RAO has to learn how often that is worthwhile."""

    delegation_probability = 0.1
