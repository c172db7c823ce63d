"""The Proposer's settings."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field


@dataclass
class ProposerConfig:
    """The Proposer, which selects each cycle's tasks."""

    kind: Annotated[str, Field(pattern="^(bayes|uniform|llm)$")] = "bayes"
    """`bayes` keeps a posterior of learnability for each task, and `llm` trains an adapter to select tasks."""
    score: Annotated[str, Field(pattern="^(variance|paper)$")] = "variance"
    """The definition of learnability: the variance of success over both arms, or R²Orch's."""
    decay: Annotated[float, Field(gt=0, le=1)] = 0.9
    """For `bayes`, the factor by which an observation's weight decays in each cycle."""
    floor: Annotated[float, Field(ge=0, le=1)] = 0.2
    """For `bayes`, the fraction of tasks that are drawn uniformly."""
    unlock: Annotated[float, Field(ge=0, le=1)] = 0.25
    """For `bayes`, the success at one level of a generated family that unlocks the next level."""
    lr: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1e-4
    """For `llm`, the adapter's learning rate."""
    least_weights: Annotated[int, Field(ge=0)] = 10**8
    """For `llm`, the minimum number of parameters. A smaller model cannot read a list of tasks, so `bayes` is used."""
