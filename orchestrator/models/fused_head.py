"""TRL's fused language-model head. Importing TRL takes seconds, so only a policy that is trained loads this module."""

from transformers import PreTrainedModel

from orchestrator.models.trl_imports import guard_trl_import

with guard_trl_import():
    from trl.trainer.utils import add_fused_lm_head


def add_fused_head(model: PreTrainedModel, temperature: float) -> None:
    """Make `model(..., fused_lm_head=True)` return the labels' log-probabilities without materializing all logits."""
    add_fused_lm_head(model, temperature=temperature)
