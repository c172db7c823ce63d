"""The `llm` Proposer's model: a LoRA adapter on the frozen base, trained by policy gradient with a KL penalty."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from orchestrator.curriculum.frozen_model import FrozenBaseModel
from orchestrator.errors import UsageError
from orchestrator.models.tree_attention import TreeAttention
from orchestrator.trainer.compilation import configure_layers
from proposer.llm import LETTERS, PairSample

_KL_COEFFICIENT = 1.0
_MAX_GRADIENT_NORM = 1.0
_CHECKPOINT_FILE = "proposer.pt"


def compute_pairwise_loss(logits: Tensor, reference_logits: Tensor, sample: PairSample) -> Tensor:
    """Return the policy gradient loss of a pair, plus the exact KL divergence from the reference over the letters.

    The second pick is sampled without replacement, so its probability is normalized without the first.
    """
    first = sample.first_choice
    logprobs = logits.log_softmax(-1)
    second_logprob = logits[sample.second_choice] - torch.cat([logits[:first], logits[first + 1 :]]).logsumexp(-1)
    kl_divergence = (logprobs.exp() * (logprobs - reference_logits.log_softmax(-1))).sum()
    return -sample.advantage * (logprobs[first] - second_logprob) / 2 + _KL_COEFFICIENT * kl_divergence


class AdapterProposerModel:
    def __init__(self, base_model: FrozenBaseModel, lr: float) -> None:
        self._base_model = base_model
        self._letter_tokens = [base_model.renderer.encode(letter)[-1] for letter in LETTERS]
        if len(set(self._letter_tokens)) < len(LETTERS):
            raise UsageError("proposer=llm needs a tokenizer with a distinct token for each of the letters A to H")
        parameters = base_model.policy.model.named_parameters()
        self._adapter_parameters = {name: parameter for name, parameter in parameters if parameter.requires_grad}
        # The optimizer steps on the CPU, where the adapter is between uses.
        self._optimizer = torch.optim.AdamW(self._adapter_parameters.values(), lr, betas=(0.9, 0.95), weight_decay=0)

    def compute_probabilities(self, prompts: Sequence[str]) -> list[list[float]]:
        with self._base_model.move_to_device(), torch.no_grad():
            return [self._compute_letter_logits(prompt).softmax(-1).tolist() for prompt in prompts]

    def train_step(self, samples: Sequence[PairSample]) -> None:
        """Take one optimizer step on the mean loss of `samples`, unless the gradient is not finite."""
        with self._base_model.move_to_device() as policy:
            for sample in samples:
                with torch.no_grad(), policy.model.disable_adapter():
                    reference_logits = self._compute_letter_logits(sample.prompt)
                with configure_layers(policy.layers, compiled=False, recomputed_layers=len(policy.layers)):
                    loss = compute_pairwise_loss(self._compute_letter_logits(sample.prompt), reference_logits, sample)
                (loss / len(samples)).backward()
        gradient_norm = torch.nn.utils.clip_grad_norm_(self._adapter_parameters.values(), _MAX_GRADIENT_NORM)
        if gradient_norm.isfinite():
            self._optimizer.step()
        self._optimizer.zero_grad()

    def save_checkpoint(self, directory: Path) -> None:
        state = {"adapter": self._adapter_parameters, "optimizer": self._optimizer.state_dict()}
        torch.save(state, directory / _CHECKPOINT_FILE)

    def load_checkpoint(self, directory: Path) -> None:
        state = torch.load(directory / _CHECKPOINT_FILE, weights_only=True)
        self._base_model.policy.model.load_state_dict(state["adapter"], strict=False)
        self._optimizer.load_state_dict(state["optimizer"])

    def _compute_letter_logits(self, prompt: str) -> Tensor:
        policy = self._base_model.policy
        tokens = self._base_model.encode_prompt(prompt, reply_tokens=1)
        attention_arguments = {}
        if policy.uses_tree_attention:
            attention_arguments["attend"] = TreeAttention([len(tokens)], [np.arange(len(tokens))], policy.device)
        with policy.autocast():
            input_ids = torch.tensor([tokens], device=policy.device)
            output = policy.model(input_ids=input_ids, **attention_arguments, use_cache=False, logits_to_keep=1)
        logits: Tensor = output.logits
        return logits[0, -1, self._letter_tokens].float()
