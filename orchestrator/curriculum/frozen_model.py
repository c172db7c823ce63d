"""A frozen copy of the base model, for the skill writer and the `llm` Proposer.

It is loaded on first use, and is offloaded to the CPU between uses.
"""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

import torch

from orchestrator.agent.chat import ChatRenderer, build_chat_renderer
from orchestrator.config import Config
from orchestrator.inference.in_process import build_local_sampler
from orchestrator.inference.local_worker import DEFAULT_SYSTEM_PROMPT
from orchestrator.inference.sampler import SamplingRequest
from orchestrator.models.policy import Policy, build_policy, get_frozen_dtype, load_pretrained, resolve_device
from orchestrator.seeds import derive_seed

_LORA_RANK = 8
_WRITER_TEMPERATURE = 0.7


class FrozenBaseModel:
    def __init__(self, name: str, config: Config, release_gpu: Callable[[], AbstractContextManager[object]]) -> None:
        """`release_gpu` returns a context in which the sampler has freed its GPU memory."""
        self._name = name
        self._config = config
        self._release_gpu = release_gpu

    @functools.cached_property
    def policy(self) -> Policy:
        """The base model with a LoRA adapter, which only the `llm` Proposer uses and trains."""
        base_model, tokenizer = load_pretrained(self._name, get_frozen_dtype(self._config.model))
        seed = derive_seed(self._config.seed, "proposer")
        return build_policy(base_model, tokenizer, lora_rank=_LORA_RANK, seed=seed, temperature=1.0)

    @functools.cached_property
    def renderer(self) -> ChatRenderer:
        renderer = build_chat_renderer(self.policy.base_model, self.policy.tokenizer, self._config.model)
        renderer.stops_at_cell_end = False
        return renderer

    def encode_prompt(self, text: str, reply_tokens: int) -> Sequence[int]:
        """Return the prompt's tokens, truncated on the left so that `reply_tokens` more fit in the context."""
        tokens, _ = self.renderer.render_prompt(DEFAULT_SYSTEM_PROMPT, [], text)
        return tokens[reply_tokens - self.policy.max_positions :]

    @contextlib.contextmanager
    def move_to_device(self) -> Iterator[Policy]:
        """Keep the model on `model.device` for the duration of the context."""
        with self._release_gpu():
            self.policy.model.to(resolve_device(self._config.model.device))
            yield self.policy
            self.policy.model.cpu()
            torch.cuda.empty_cache()

    def generate_replies(self, prompts: Sequence[str]) -> list[str]:
        """Sample one reply for each prompt, with the adapter disabled."""
        max_tokens = min(self._config.skills.writer.reply_tokens, self.policy.max_positions // 2)
        requests = []
        for index, prompt in enumerate(prompts):
            seed = derive_seed(self._config.seed, index, prompt)
            tokens = self.encode_prompt(prompt, max_tokens)
            requests.append(SamplingRequest(tokens, [], seed, max_tokens, _WRITER_TEMPERATURE))
        with self.move_to_device() as policy, policy.model.disable_adapter():
            sampler = build_local_sampler(policy, self.renderer, self._config)
            completions = asyncio.run(sampler.sample_completions(requests))
            del sampler  # Its KV cache must be freed before the context releases the GPU memory.
        return [self.renderer.decode(completion.tokens) for completion in completions]
