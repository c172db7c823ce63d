"""The Python API of `r2orch solve`, `r2orch eval` and `r2orch export`."""

from pathlib import Path

from orchestrator.errors import Outage, UsageError
from orchestrator.serving.evaluation import evaluate
from orchestrator.serving.export import export
from orchestrator.serving.solver import Solution, Solver
from orchestrator.types import JsonValue

__all__ = ["Outage", "Solution", "Solver", "UsageError", "evaluate", "export", "solve"]


def solve(goal: str, agent: str | Path, context: JsonValue = None) -> Solution:
    """Load `agent` and solve one goal. For several goals use `Solver`, which loads the agent once."""
    with Solver(agent) as solver:
        return solver.solve(goal, context)
