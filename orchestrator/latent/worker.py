"""Serves a trained latent team as a worker that a cell can call with `ask`."""

import asyncio
import contextlib
import weakref
from collections.abc import Sequence

import torch

from orchestrator.config import Config, WorkerConfig
from orchestrator.errors import ToolError
from orchestrator.inference.worker import WorkerResponse
from orchestrator.latent.checkpoint import load_team_config, open_trained_team
from orchestrator.latent.decoder_state import ContextOverflowError
from orchestrator.latent.team import TeamRequest
from orchestrator.runtime.batching import DynamicBatcher


class TeamWorker:
    """Decodes greedily, on the device and in the sandbox of `host_config`."""

    def __init__(self, run_directory: str, worker_config: WorkerConfig, host_config: Config) -> None:
        config = load_team_config(run_directory)
        config.model.device = host_config.model.device
        config.sandbox = host_config.sandbox
        config.team.reply_tokens = min(config.team.reply_tokens, worker_config.reply_tokens)
        stack = contextlib.ExitStack()
        self._team = stack.enter_context(open_trained_team(config))
        self._batcher = DynamicBatcher(self._answer_batch)
        weakref.finalize(self, stack.close)

    async def answer_prompt(self, prompt: str) -> WorkerResponse:
        (response,) = await self._batcher([prompt])
        if response is None:
            raise ToolError("the prompt is too long for this team")
        return response

    def _answer_batch(self, prompts: Sequence[str]) -> list[WorkerResponse | None]:
        """Return a response for each prompt, or None for one that overflows the context.

        The batch is bisected until it is within `team.eval_batch`, and until any prompt that overflows is isolated.
        """
        if len(prompts) <= self._team.config.eval_batch:
            try:
                return list(self._generate_responses(prompts))
            except ContextOverflowError:
                if len(prompts) == 1:
                    return [None]
        middle = len(prompts) // 2
        return self._answer_batch(prompts[:middle]) + self._answer_batch(prompts[middle:])

    @torch.no_grad()
    def _generate_responses(self, prompts: Sequence[str]) -> Sequence[WorkerResponse]:
        state, suffix, decoded_counts = self._team.run_rounds([TeamRequest(prompt) for prompt in prompts])
        sampler = self._team.build_sampler(seed=0, temperature=0.0)
        responses = asyncio.run(self._team.generate_answers(state, suffix, decoded_counts, sampler))
        return [WorkerResponse(response.text, response.position_count) for response in responses]
