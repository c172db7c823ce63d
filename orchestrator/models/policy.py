"""Loads the model that a run samples from and trains, and frozen models.

Trainable weights are always kept in float32, so that small updates are not rounded away.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.modeling_layers import GradientCheckpointingLayer

from orchestrator.config import Config, ModelConfig
from orchestrator.errors import UsageError
from orchestrator.models.adapters import ADAPTER_WEIGHTS_FILE, get_adapter_base, is_adapter
from orchestrator.models.attention import try_enable_tree_attention
from orchestrator.seeds import derive_seed

_LORA_ALPHA = 32


@dataclass(frozen=True)
class Policy:
    model: Any
    """The PEFT wrapper of `base_model` if there is a LoRA adapter, and otherwise `base_model` itself."""
    base_model: PreTrainedModel
    """The transformers model. It includes the adapter's layers, which PEFT injects in place."""
    tokenizer: PreTrainedTokenizerBase
    uses_tree_attention: bool

    @property
    def device(self) -> torch.device:
        device: torch.device = self.base_model.device
        return device

    @property
    def max_positions(self) -> int:
        """The context length that the model's config declares."""
        return getattr(self.base_model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize

    @property
    def backbone(self) -> Any:
        """The decoder without its language-model head."""
        return self.base_model.base_model

    @property
    def layers(self) -> list[torch.nn.Module]:
        return [module for module in self.base_model.modules() if isinstance(module, GradientCheckpointingLayer)]

    @property
    def is_bf16(self) -> bool:
        return uses_bf16(self.device)

    def autocast(self, cache_enabled: bool = True) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.is_bf16, cache_enabled=cache_enabled)


def resolve_device(name: str) -> torch.device:
    """Return the device that the value `name` of `model.device` selects."""
    has_cuda = torch.cuda.is_available()
    if name == "auto":
        return torch.device("cuda" if has_cuda else "cpu")
    available_types = ("cpu", "cuda") if has_cuda else ("cpu",)
    if name.partition(":")[0] not in available_types:
        raise UsageError(f"model.device: there is no device {name!r} here; use auto, cpu or, with a GPU, cuda")
    return torch.device(name)


def uses_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def get_frozen_dtype(config: ModelConfig) -> torch.dtype:
    """Return the dtype of weights that are not trained, which is the compute dtype of `config.device`."""
    return torch.bfloat16 if uses_bf16(resolve_device(config.device)) else torch.float32


def load_pretrained(name: str, dtype: torch.dtype) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Load a model into main memory. For a LoRA adapter's directory, load its base model and merge the adapter."""
    if is_adapter(name):
        model, tokenizer = load_merged_model(get_adapter_base(Path(name)), Path(name))
        return model.to(dtype).requires_grad_(True), tokenizer
    try:
        return AutoModelForCausalLM.from_pretrained(name, dtype=dtype), AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot load the model {name}: {str(error).splitlines()[0]}") from error


def load_merged_model(base_name: str, adapter: Path | None) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Load a model into main memory and merge `adapter`, in float32 so that the adapter is not rounded away."""
    model, tokenizer = load_pretrained(base_name, torch.float32)
    if adapter:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, adapter).merge_and_unload()
    return model, tokenizer


def load_for_training(
    name: str, config: ModelConfig, on_host: bool = False
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Load a model onto its device. With `on_host` it stays in main memory, since it may fit only once sharded."""
    device = resolve_device(config.device)
    dtype = get_frozen_dtype(config) if config.lora_rank else torch.float32
    model, tokenizer = load_pretrained(name, dtype)
    if not on_host:
        model = model.to(device)
    return model, tokenizer


def add_lora_adapter(model: PreTrainedModel, rank: int, seed: int) -> Any:
    """Inject a new LoRA adapter into the linear layers of `model`, and return the PEFT wrapper."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    lora_config = LoraConfig(r=rank, lora_alpha=_LORA_ALPHA, target_modules="all-linear", task_type="CAUSAL_LM")
    return get_peft_model(model, lora_config)


def build_policy(
    base_model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, lora_rank: int, seed: int, temperature: float
) -> Policy:
    """Return a trainable policy, with tree attention if possible, a fused head, and an adapter if `lora_rank` > 0.

    It stays in eval mode, without dropout, because the trainer must compute the distribution that was sampled from.
    """
    from orchestrator.models.fused_head import add_fused_head

    uses_tree_attention = try_enable_tree_attention(base_model.eval())
    add_fused_head(base_model, temperature)
    model = add_lora_adapter(base_model, lora_rank, seed) if lora_rank else base_model
    return Policy(model.eval(), base_model, tokenizer, uses_tree_attention)


def load_policy(base_name: str, checkpoint: Path | None, config: Config, on_host: bool = False) -> Policy:
    """Load the trainable policy from `checkpoint` or, if there is none, initialize it from `base_name`."""
    lora_rank = config.model.lora_rank
    name = str(checkpoint) if checkpoint and not lora_rank else base_name
    base_model, tokenizer = load_for_training(name, config.model, on_host)
    adapter_seed = derive_seed(config.seed, "adapter")
    policy = build_policy(base_model, tokenizer, lora_rank, adapter_seed, config.rollout.temperature)
    if checkpoint and lora_rank:
        from peft import set_peft_model_state_dict

        set_peft_model_state_dict(policy.model, load_file(checkpoint / ADAPTER_WEIGHTS_FILE))
    return policy


def load_frozen_policy(
    base_name: str, adapter: Path | None, config: ModelConfig, allow_tree_attention: bool = True
) -> Policy:
    """Load a model for inference only, with `adapter` merged."""
    dtype = get_frozen_dtype(config)
    model, tokenizer = load_merged_model(base_name, adapter) if adapter else load_pretrained(base_name, dtype)
    model = model.to(resolve_device(config.device), dtype).eval().requires_grad_(False)
    uses_tree_attention = allow_tree_attention and try_enable_tree_attention(model)
    return Policy(model, model, tokenizer, uses_tree_attention)
