"""The CISPO loss, its importance ratio, and the KL divergence between the sampler and the trainer.

π is the trainer's policy, and μ is the policy that sampled the tokens. Every argument has one value per target token.
"""

import torch
from torch import Tensor


def compute_importance_ratio(logprobs: Tensor, inference_logprobs: Tensor, max_ratio: float) -> Tensor:
    """Return the truncated importance ratio stopgrad(min(π/μ, max_ratio))."""
    return (logprobs.detach() - inference_logprobs).exp().clamp(max=max_ratio)


def compute_cispo_loss(logprobs: Tensor, inference_logprobs: Tensor, weights: Tensor, max_ratio: float) -> Tensor:
    """Return the CISPO loss −Σ ratio · weight · log π.

    Clipping bounds a token's weight and never drops its gradient. With μ = π this is a weighted SFT loss.
    """
    ratio = compute_importance_ratio(logprobs, inference_logprobs, max_ratio)
    return -(ratio * weights * logprobs).sum()


def estimate_kl(logprobs: Tensor, inference_logprobs: Tensor) -> Tensor:
    """Return the k3 estimate of KL(μ ‖ π) for each token that μ sampled. It is unbiased and never negative."""
    log_ratio = (logprobs - inference_logprobs).double()
    return torch.expm1(log_ratio) - log_ratio
