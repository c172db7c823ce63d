"""A run's named workers, which a cell calls through the tool `ask`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field, validate_call

from orchestrator.config import WorkerConfig
from orchestrator.errors import ToolError
from orchestrator.inference.worker import Worker, WorkerResponse

_MAX_PROMPT_CHARS = 1_000_000
_TOKENS_PER_COST_UNIT = 1000


@dataclass(frozen=True)
class WorkerPool:
    workers: Mapping[str, tuple[Worker, WorkerConfig]] = field(default_factory=dict)

    @property
    def worker_descriptions(self) -> str:
        """One line for each worker, to follow `Prompts.workers_note`."""
        return "".join(f"\n{name!r}: {config.about}".removesuffix(": ") for name, (_, config) in self.workers.items())

    @validate_call
    async def ask_worker(
        self, name: str, prompt: Annotated[str, Field(max_length=_MAX_PROMPT_CHARS)]
    ) -> tuple[WorkerResponse, float]:
        """Return the response of the worker `name`, and its cost. The parameter names are those of the tool `ask`."""
        if name not in self.workers:
            raise ToolError(f"there is no worker named {name!r}")
        worker, config = self.workers[name]
        response = await worker.answer_prompt(prompt)
        return response, config.cost * response.token_count / _TOKENS_PER_COST_UNIT
