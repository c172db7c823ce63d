"""Supervised fine-tuning (SFT) on stored traces or on a scripted policy's trees, so that RL starts with some successes.

In both cases the tokens are laid out exactly as in a rollout. Importing this module loads TRL.
"""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from orchestrator.agent.chat import ChatRenderer, build_chat_renderer
from orchestrator.errors import UsageError
from orchestrator.models.from_scratch import build_random_model, train_tokenizer
from orchestrator.models.policy import build_policy, load_for_training, resolve_device
from orchestrator.seeds import derive_seed
from orchestrator.warm_start.inputs import WarmStartInputs
from orchestrator.warm_start.scripted import build_scripted_samples, run_scripted_policy
from orchestrator.warm_start.sft_steps import run_sft_steps
from orchestrator.warm_start.traces import SftSample, Trace, read_traces, tokenize_traces

_MAX_TOKENIZER_TREES = 200
"""The number of trees or traces that a new tokenizer is trained on."""


@dataclass(frozen=True)
class TraceSelection:
    """The traces to train on. Without any, SFT uses the scripted policy."""

    traces: Sequence[Trace] = ()
    skipped: Counter[str] = field(default_factory=Counter)
    """The number of traces that were left out, by reason."""


def sample_traces(inputs: WarmStartInputs, path: Path) -> TraceSelection:
    """Return a reservoir sample of the traces at `path`, with at most as many as the SFT steps can consume."""
    capacity = inputs.config.warm_start.steps * inputs.config.warm_start.batch
    rng = random.Random(derive_seed(inputs.config.seed, "traces"))
    traces: list[Trace] = []
    skipped: Counter[str] = Counter()
    for index, trace in enumerate(read_traces(path, inputs.pool, inputs.prompts, skipped)):
        if index < capacity:
            traces.append(trace)
        elif (slot := rng.randrange(index + 1)) < capacity:
            traces[slot] = trace
    if not traces:
        raise UsageError(f"warm_start.path: {path} has no successful trace{_format_skipped(skipped)}")
    return TraceSelection(traces, skipped)


def train_sft_model(
    inputs: WarmStartInputs, selection: TraceSelection
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase, set[int]]:
    """Return the fine-tuned model with any adapter merged, its tokenizer, and the digests of its training tasks.

    The model is for saving only. It still has tree attention and the fused head, which `save_pretrained` omits.
    """
    config = inputs.config
    if config.model.name:
        model, tokenizer = load_for_training(config.model.name, config.model)
    else:
        tokenizer = train_tokenizer(_collect_tokenizer_corpus(inputs, selection.traces))
        model = build_random_model(config.model.shape, tokenizer, derive_seed(config.seed, "weights"))
        model = model.to(resolve_device(config.model.device))

    chat = build_chat_renderer(model, tokenizer, config.model, inputs.prompts)
    if selection.traces:
        samples, task_digests = _build_trace_samples(inputs, selection, chat)
    else:
        samples, task_digests = build_scripted_samples(inputs, chat)

    lora_rank = config.model.lora_rank if config.model.name else 0
    policy = build_policy(model, tokenizer, lora_rank, derive_seed(config.seed, "warm adapter"), temperature=1.0)
    run_sft_steps(policy, samples, config, inputs.terminal.report_progress)
    return policy.model.merge_and_unload() if lora_rank else model, tokenizer, task_digests


def _build_trace_samples(
    inputs: WarmStartInputs, selection: TraceSelection, chat: ChatRenderer
) -> tuple[list[SftSample], set[int]]:
    limits = inputs.config.limits
    format_system = inputs.build_scripted_agent(chat, limits).format_system
    skipped = selection.skipped.copy()
    tokenized = list(tokenize_traces(selection.traces, chat, format_system, limits, skipped))
    if not tokenized:
        raise UsageError(f"the warm start has no trace that fits the limits{_format_skipped(skipped)}")
    inputs.terminal.log_message(f"The warm start trains on {len(tokenized)} traces{_format_skipped(skipped)}.")
    return [sample for _, sample in tokenized], {trace.task_digest for trace, _ in tokenized}


def _collect_tokenizer_corpus(inputs: WarmStartInputs, traces: Sequence[Trace]) -> list[str]:
    """Return the texts that nodes read and write, to train a new tokenizer on."""
    # The provisional tokenizer has one token per byte, so the token limits are lifted.
    chat = ChatRenderer(train_tokenizer([]))
    limits = replace(inputs.config.limits, context_tokens=10**6, reply_tokens=10**5, tree_tokens=10**8)
    if traces:
        format_system = inputs.build_scripted_agent(chat, limits).format_system
        return [text for trace in traces[:_MAX_TOKENIZER_TREES] for text in (format_system(trace.family), *trace.turns)]
    nodes, _ = run_scripted_policy(inputs, chat, limits, min(_MAX_TOKENIZER_TREES, inputs.config.warm_start.trees))
    prompts = [chat.decode(node.tokens[: node.steps[0].start]) for node in nodes]
    steps = [step for node in nodes for step in node.steps]
    return prompts + [text for step in steps for text in (step.reply, step.output)]


def _format_skipped(skipped: Counter[str]) -> str:
    counts = ", ".join(f"{count} {reason}" for reason, count in skipped.most_common())
    return f" (skipped: {counts})" if counts else ""
