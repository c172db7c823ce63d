"""The optimizer steps of SFT. They run on the RL trainer, which computes the shared prefixes of a batch once."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from orchestrator.config import Config, UpdateConfig
from orchestrator.models.policy import Policy
from orchestrator.seeds import derive_seed
from orchestrator.trainer.samples import TrainingSample
from orchestrator.trainer.trainer import Trainer
from orchestrator.warm_start.traces import IGNORED_LABEL, SftSample

_WARMUP_DIVISOR = 20
_PROGRESS_REPORT_COUNT = 20


def run_sft_steps(
    policy: Policy, samples: Sequence[SftSample], config: Config, report_progress: Callable[[str], None]
) -> None:
    """Train `policy` in place for `warm_start.steps` steps, on this rank only."""
    settings = config.warm_start
    update_config = UpdateConfig(
        lr=settings.lr,
        weight_decay=0.0,
        max_grad_norm=1.0,
        micro_batch_tokens=config.update.micro_batch_tokens,
        compile=False,  # Batches vary in length, and compiling each length takes longer than a few steps save.
    )
    trainer = Trainer(policy, update_config)
    batches = _iterate_batches(samples, settings.batch, derive_seed(config.seed, "warm start") % 2**32)
    report_interval = max(1, settings.steps // _PROGRESS_REPORT_COUNT)
    losses = []
    for step_index, batch in enumerate(itertools.islice(batches, settings.steps)):
        for parameter_group in trainer.optimizer.param_groups:
            parameter_group["lr"] = settings.lr * _compute_lr_factor(step_index, settings.steps)
        losses.append(trainer.train_step(_build_training_samples(batch)).loss)
        if len(losses) == report_interval:
            report_progress(f"warm start: step {step_index + 1} of {settings.steps}, loss {np.mean(losses):.3f}")
            losses.clear()


def _compute_lr_factor(step_index: int, step_count: int) -> float:
    """Return the factor of the learning rate under linear warmup, followed by linear decay to zero."""
    warmup_steps = step_count // _WARMUP_DIVISOR
    if step_index < warmup_steps:
        return step_index / warmup_steps
    return (step_count - step_index) / (step_count - warmup_steps)


def _iterate_batches(samples: Sequence[SftSample], batch_size: int, seed: int) -> Iterator[list[SftSample]]:
    """Yield batches without end. Each epoch is a new permutation of `samples`, and its last batch may be smaller."""
    for epoch in itertools.count():
        permutation = torch.randperm(len(samples), generator=torch.Generator().manual_seed(seed + epoch))
        for indices in permutation.split(batch_size):
            yield [samples[index] for index in indices.tolist()]


def _build_training_samples(batch: Sequence[SftSample]) -> list[TrainingSample]:
    """Return the samples of `batch` that have a label, weighted so that the loss is the mean over all labels."""
    targets_by_sample = [np.flatnonzero(np.array(sample.labels) != IGNORED_LABEL) for sample in batch]
    target_count = sum(map(len, targets_by_sample))
    return [
        TrainingSample(
            tokens=np.array(sample.input_ids)[: targets[-1] + 1],
            targets=targets,
            weights=np.full(len(targets), 1 / target_count, dtype=np.float32),
            inference_logprobs=None,
        )
        for sample, targets in zip(batch, targets_by_sample, strict=True)
        if len(targets)
    ]
