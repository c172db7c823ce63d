"""Checks, before training starts, that an out-of-process sampler runs the same model as the trainer."""

import asyncio
import math
from collections.abc import Sequence

import numpy as np

from orchestrator.errors import UsageError
from orchestrator.inference.sampler import Sampler, SamplingRequest
from orchestrator.trainer.learner import Learner
from orchestrator.trainer.samples import TrainingSample

_MAX_KL = 0.05
"""bfloat16 rounding stays well below this. Another model, or log-probabilities that ignore the temperature, do not."""
_MIN_DETECTABLE_KL = 0.2
"""The KL from which a perturbation of the adapter is large enough to show whether the sampler applies it."""
_MAX_KL_RATIO = 0.1
"""The limit on the KL to the perturbed policy, as a fraction of the KL to the unperturbed one."""
_NOISE_SCALES = (0.01, 0.03, 0.1, 0.3, 1.0)
_COMPLETION_COUNT = 16


def require_matching_logprobs(
    sampler: Sampler, learner: Learner, prompt: Sequence[int], temperature: float, max_tokens: int
) -> None:
    """Raise `UsageError` unless `sampler` and `learner` give the same log-probabilities to completions of `prompt`.

    The check uses negative weight versions, which no training step has.
    """
    sampler.update_weights(-1)
    kl = _measure_kl(learner, _generate_samples(sampler, prompt, temperature, max_tokens))
    if kl > _MAX_KL:
        raise UsageError(
            f"the sampler's log-probabilities are not the trainer's (KL {kl:.2g}). A vLLM server must serve the same "
            "model, with --logprobs-mode processed_logprobs"
        )
    if not learner.has_adapter:
        return

    # A new LoRA adapter is the identity, and vLLM silently skips modules whose names it does not know. The adapter is
    # therefore perturbed with increasing noise until it changes the policy.
    for index, noise_scale in enumerate(_NOISE_SCALES):
        learner.perturb_adapter(noise_scale)
        sampler.update_weights(-2 - index)
        samples = _generate_samples(sampler, prompt, temperature, max_tokens)
        perturbed_kl = _measure_kl(learner, samples)
        learner.perturb_adapter(0.0)
        unperturbed_kl = _measure_kl(learner, samples)
        if max(perturbed_kl, unperturbed_kl) < _MIN_DETECTABLE_KL:
            continue
        if perturbed_kl > _MAX_KL_RATIO * unperturbed_kl:
            raise UsageError(
                f"the sampler does not apply the whole LoRA adapter (KL {perturbed_kl:.2g} with it, "
                f"{unperturbed_kl:.2g} without); use sampler=local or model.lora_rank=0 for this model"
            )
        return


def _generate_samples(
    sampler: Sampler, prompt: Sequence[int], temperature: float, max_tokens: int
) -> list[TrainingSample]:
    """Return completions of `prompt` as training samples whose loss weights are zero."""
    requests = [
        SamplingRequest(prompt, [], index, max_tokens, temperature, tree_index=index)
        for index in range(_COMPLETION_COUNT)
    ]
    return [
        TrainingSample(
            np.array([*prompt, *completion.tokens]),
            len(prompt) + np.arange(len(completion.tokens)),
            np.zeros(len(completion.tokens), dtype=np.float32),
            inference_logprobs=np.array(completion.logprobs, dtype=np.float32),
        )
        for completion in asyncio.run(sampler.sample_completions(requests))
    ]


def _measure_kl(learner: Learner, samples: Sequence[TrainingSample]) -> float:
    """Return the KL between the sampler and the trainer. With zero loss weights the step changes no parameter."""
    kl = learner.train_step(samples).sampler_kl
    return math.inf if kl is None else kl
