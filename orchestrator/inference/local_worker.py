"""A worker that runs a frozen model in this process. Concurrent prompts are sampled as one batch."""

from dataclasses import replace

from orchestrator.agent.chat import build_chat_renderer
from orchestrator.config import Config, WorkerConfig
from orchestrator.errors import ToolError
from orchestrator.inference.in_process import build_local_sampler
from orchestrator.inference.queued_sampler import QueuedSampler
from orchestrator.inference.sampler import SamplingRequest
from orchestrator.inference.worker import WorkerResponse
from orchestrator.models.policy import load_frozen_policy

DEFAULT_SYSTEM_PROMPT = "You are a helpful assistant."


class LocalWorker:
    def __init__(self, name: str, settings: WorkerConfig, config: Config) -> None:
        model_config = replace(config.model, template_args={})
        policy = load_frozen_policy(name, None, model_config)
        self._chat = build_chat_renderer(policy.base_model, policy.tokenizer, model_config)
        self._chat.stops_at_cell_end = False
        self._sampler = QueuedSampler(build_local_sampler(policy, self._chat, config))
        self._max_positions = policy.max_positions
        self._reply_tokens = settings.reply_tokens

    async def answer_prompt(self, prompt: str) -> WorkerResponse:
        prompt_tokens, _ = self._chat.render_prompt(DEFAULT_SYSTEM_PROMPT, [], prompt)
        if len(prompt_tokens) >= self._max_positions:
            raise ToolError(f"the prompt has {len(prompt_tokens)} tokens, and this worker reads {self._max_positions}")
        max_tokens = min(self._reply_tokens, self._max_positions - len(prompt_tokens))
        request = SamplingRequest(prompt_tokens, messages=[], seed=0, max_tokens=max_tokens, temperature=0.0)
        (completion,) = await self._sampler.sample_completions([request])
        return WorkerResponse(
            text=self._chat.decode(completion.tokens).strip(),
            token_count=len(prompt_tokens) + len(completion.tokens),
            truncated=completion.truncated,
        )
