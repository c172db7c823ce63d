"""The trainer's only input: token sequences, their target tokens, and a loss weight for each target."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class TrainingSample:
    tokens: np.ndarray
    targets: np.ndarray
    """Increasing indices into `tokens`. The last one is the last token, since later tokens cannot affect the loss."""
    weights: np.ndarray
    """One per target, already normalized over the batch, so that any split of the batch sums to the same loss."""
    inference_logprobs: np.ndarray | None
    """log μ of each target when it was sampled. None selects the SFT loss, in which the importance ratio is 1."""


def sort_by_prefix(samples: Iterable[TrainingSample]) -> list[TrainingSample]:
    """Sort `samples` lexicographically by their tokens, so that those with a common prefix are adjacent."""
    return sorted(samples, key=lambda sample: sample.tokens.astype(">u4").tobytes())


def compute_common_prefix_lengths(sorted_samples: Sequence[TrainingSample]) -> list[int]:
    """Return the length of each sample's common prefix with the previous sample, and 0 for the first."""
    lengths = [0] if sorted_samples else []
    for previous, sample in itertools.pairwise(sorted_samples):
        end = min(len(previous.tokens), len(sample.tokens))
        lengths.append(int((previous.tokens[:end] == sample.tokens[:end]).cumprod().sum()))
    return lengths
