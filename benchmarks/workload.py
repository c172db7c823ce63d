"""The trees and the model that the speed benchmarks share.

A scripted policy solves small TextCraft tasks of the medium level. Each step starts with 50 to 150 random reasoning
tokens, so the trees share no more tokens than sampled ones would: they diverge at their first action token.
"""

import contextlib
import itertools
import random
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from orchestrator.agent.chat import ChatRenderer
from orchestrator.config import Config, Limits, RolloutConfig, SandboxConfig, TasksConfig
from orchestrator.inference.in_process import build_local_sampler
from orchestrator.inference.sampler import Completion, Sampler, SamplingRequest
from orchestrator.inference.scripted_sampler import ScriptedSampler
from orchestrator.models.from_scratch import build_random_model, train_tokenizer
from orchestrator.models.fused_head import add_fused_head
from orchestrator.models.policy import Policy, add_lora_adapter, build_policy, resolve_device, uses_bf16
from orchestrator.rollout.tree import Agent, RolloutRequest
from orchestrator.sandbox.factory import open_sandbox
from orchestrator.sandbox.protocol import Sandbox
from orchestrator.storage.prompts import read_format_1_prompts
from orchestrator.tasks.textcraft import TextCraft
from orchestrator.types import Tree

RAO_PROMPT_TOKENS = 1216
"""The length of the RAO authors' system prompt."""
_QWEN3_VOCAB_SIZE = 151_936
_FILLER_WORDS = ["".join(letters) for letters in itertools.product("bcdfghjklm", "aeiou", "npqrstvwxz")]
_MAX_RECIPES = 12
"""Applies without `--full`. The script launches children sequentially, so a larger task is very slow on a CPU."""
_PROMPTS = read_format_1_prompts()
"""A short prompt that never changes, so that the workload does not depend on the default prompts."""
_LIMITS = Limits(tree_nodes=2048, tree_tokens=10**7)


@dataclass(frozen=True)
class _ModelShape:
    hidden_size: int
    intermediate_size: int
    layer_count: int
    head_count: int
    key_value_head_count: int
    head_dim: int
    vocab_size: int = 0
    """0 selects the size of the workload's tokenizer."""
    lora_rank: int = 0

    def to_model_config(self) -> dict[str, Any]:
        return {
            "model_type": "qwen3",
            "hidden_size": self.hidden_size,
            "intermediate_size": self.intermediate_size,
            "num_hidden_layers": self.layer_count,
            "num_attention_heads": self.head_count,
            "num_key_value_heads": self.key_value_head_count,
            "head_dim": self.head_dim,
            "vocab_size": self.vocab_size,
            "tie_word_embeddings": self.vocab_size > 0,
        }


_MODEL_SHAPES = {
    "small": _ModelShape(256, 768, layer_count=4, head_count=4, key_value_head_count=2, head_dim=64),
    "0.6b": _ModelShape(
        1024, 3072, layer_count=28, head_count=16, key_value_head_count=8, head_dim=128, vocab_size=_QWEN3_VOCAB_SIZE
    ),
    "4b": _ModelShape(
        2560,
        9728,
        layer_count=36,
        head_count=32,
        key_value_head_count=8,
        head_dim=128,
        vocab_size=_QWEN3_VOCAB_SIZE,
        lora_rank=16,
    ),
}


class Workload:
    def __init__(self, options: Namespace, sandbox: Sandbox) -> None:
        self.device = resolve_device("auto")
        hardware = torch.cuda.get_device_name() if self.device.type == "cuda" else f"{torch.get_num_threads()} threads"
        self.metadata = {"tasks": options.tasks or "generated", "shape": options.shape, "hardware": hardware}
        self._sandbox = sandbox
        self._shape = _MODEL_SHAPES[options.shape]
        self._is_full = options.full
        self._family = TextCraft(TasksConfig(path=options.tasks, levels=["medium"], heldout=0, generated=200), 0)
        self._system_prompt = _PROMPTS.format_system(
            RolloutConfig(),
            guide_key=self._family.guide_key,
            tool_guide=self._family.tool_guide,
            may_delegate=True,
        )
        goals = [task.goal for task in self._family.train]
        first_replies = [self._family.script([goal], random.Random(0)) for goal in goals]
        self.tokenizer = train_tokenizer([self._system_prompt, *_FILLER_WORDS, *goals, *first_replies])
        self._renderer = ChatRenderer(self.tokenizer)

    def generate_trees(self, prompt_tokens: int | None, timed_sampler: Sampler | None = None) -> list[Tree]:
        """Return the scripted trees.

        `prompt_tokens` pads the system prompt to that length. `timed_sampler` samples as many tokens as the script's
        replies have.
        """
        prompts = _PROMPTS
        if prompt_tokens:
            padding_tokens = prompt_tokens - len(self._renderer.encode(self._system_prompt))
            padding = _generate_filler(padding_tokens, random.Random(0))
            prompts = replace(prompts, instructions=padding + prompts.instructions)
        sampler: Sampler = ScriptedSampler(self._generate_reply, self._renderer)
        if timed_sampler:
            sampler = _ShadowSampler(sampler, timed_sampler)
        families = {"textcraft": self._family}
        agent = Agent(families, self._renderer, sampler, self._sandbox, _LIMITS, RolloutConfig(), prompts=prompts)
        trees = agent.roll_out(self._build_rollout_requests())
        assert all(tree.success == 1 for tree in trees)
        return trees

    def _generate_reply(self, messages: Sequence[str], rng: random.Random) -> str:
        return _generate_filler(rng.randint(50, 150), rng) + self._family.script(messages, rng)

    def _build_rollout_requests(self) -> list[RolloutRequest]:
        task_count = 8 if self._is_full else 2
        trees_per_task = 8 if self._is_full else 4
        eligible_tasks = [
            task for task in self._family.train if self._is_full or len(task.data.recipes) <= _MAX_RECIPES
        ]
        return [
            RolloutRequest(task, seed=task_index * trees_per_task + tree_index)
            for task_index, task in enumerate(random.Random(0).sample(eligible_tasks, task_count))
            for tree_index in range(trees_per_task)
        ]

    def create_model(self) -> PreTrainedModel:
        """Return a model with random weights, which are the same for every call."""
        with self.device:
            return build_random_model(self._shape.to_model_config(), self.tokenizer, 0).eval()

    def create_policy(self, uses_tree_attention: bool) -> Policy:
        """Return a policy for a new model. Without `uses_tree_attention` it keeps the attention of transformers."""
        model = self.create_model()
        lora_rank = self._shape.lora_rank
        if lora_rank and uses_bf16(self.device):
            model = model.bfloat16()
        if uses_tree_attention:
            return build_policy(model, self.tokenizer, lora_rank, seed=0, temperature=1.0)
        add_fused_head(model, temperature=1.0)
        wrapped_model = add_lora_adapter(model, lora_rank, seed=0).eval() if lora_rank else model
        return Policy(wrapped_model, model, self.tokenizer, uses_tree_attention=False)

    def create_local_sampler(self, policy: Policy) -> Sampler:
        return build_local_sampler(policy, FixedLengthRenderer(self.tokenizer), Config())


class FixedLengthRenderer(ChatRenderer):
    """Has no stop condition, so every reply runs to its `max_tokens`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(tokenizer)
        self.stops_at_cell_end = False
        self.end_tokens = frozenset()


class _ShadowSampler(Sampler):
    """Returns the scripted replies, while a real sampler generates equally many tokens.

    The real sampler's prompts contain its own earlier replies, so its KV cache is reused as in a real rollout.
    """

    def __init__(self, scripted_sampler: Sampler, real_sampler: Sampler) -> None:
        self._scripted_sampler = scripted_sampler
        self._real_sampler = real_sampler
        # A node reuses one list of messages, so the list's id identifies it. Storing the list keeps that id unique.
        self._histories: dict[int, tuple[Sequence[str], list[int]]] = {}

    async def sample_completions(self, requests: Sequence[SamplingRequest]) -> list[Completion]:
        scripted_completions = await self._scripted_sampler.sample_completions(requests)
        real_requests = []
        for request, completion in zip(requests, scripted_completions, strict=True):
            _, history_tokens = self._histories.get(id(request.messages), ((), []))
            prompt = [*history_tokens, *request.prompt[len(history_tokens) :]]
            real_requests.append(replace(request, prompt=prompt, max_tokens=len(completion.tokens)))
        real_completions = await self._real_sampler.sample_completions(real_requests)
        for request, completion in zip(real_requests, real_completions, strict=True):
            self._histories[id(request.messages)] = request.messages, [*request.prompt, *completion.tokens]
        return scripted_completions

    def update_weights(self, weight_version: int) -> None:
        self._real_sampler.update_weights(weight_version)


@contextlib.contextmanager
def open_workload(options: Namespace) -> Iterator[Workload]:
    with contextlib.closing(open_sandbox(SandboxConfig(), _LIMITS)) as sandbox:
        yield Workload(options, sandbox)


def _generate_filler(token_count: int, rng: random.Random) -> str:
    """Return `token_count` tokens of random text. A word and its trailing space are one token each."""
    return "".join(f"{word} " for word in rng.choices(_FILLER_WORDS, k=token_count // 2))
