"""The policy and its trainer on any number of ranks. Every rank runs each collective method that the master calls."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from orchestrator.config import Config
from orchestrator.models.adapters import ADAPTER_WEIGHTS_FILE
from orchestrator.models.policy import load_policy, resolve_device
from orchestrator.runtime.signals import ignore_stop_signals
from orchestrator.trainer import parallel
from orchestrator.trainer.checkpoint import OPTIMIZER_DIRECTORY, load_optimizer_state, save_optimizer_state
from orchestrator.trainer.cost_model import get_peak_flops
from orchestrator.trainer.samples import TrainingSample
from orchestrator.trainer.trainer import Trainer, UpdateMetrics
from orchestrator.trainer.world import World

_PEFT_PREFIX = "base_model.model."


def _run_on_every_rank[Method: Callable[..., Any]](method: Method) -> Method:
    """Make the master broadcast each call of `method` to the ranks that wait in `Learner.serve_master`."""

    @functools.wraps(method)
    def broadcast_and_call(learner: Learner, *args: Any, **kwargs: Any) -> Any:
        if learner.world.is_master:
            learner.world.broadcast_object((method.__name__, args, kwargs))
        return method(learner, *args, **kwargs)

    return cast(Method, broadcast_and_call)


class Learner:
    def __init__(
        self, base_name: str, checkpoint: Path | None, config: Config, world: World, for_training: bool = True
    ) -> None:
        self.base_name = base_name
        self.world = world
        self.has_adapter = config.model.lora_rank > 0
        self.is_sharded = world.world_size > 1 and config.update.parallel == "fsdp"
        self.policy = load_policy(base_name, checkpoint, config, on_host=self.is_sharded)
        if self.is_sharded:
            parallel.shard_with_fsdp(self.policy, resolve_device(config.model.device), world.world_size)
        self.trainer = Trainer(self.policy, config.update, world)
        self._unperturbed_weights: dict[str, Tensor] = {}
        if for_training and self.policy.device.type == "cpu":
            # The first measurement turns off MKL's dynamic threading, which can change rounding. It precedes the first
            # cycle so that a resumed run and an uninterrupted one compute every cycle identically.
            get_peak_flops(self.policy.device, self.policy.is_bf16)
        if for_training and checkpoint and (checkpoint / OPTIMIZER_DIRECTORY).exists():
            load_optimizer_state(self.trainer, world, checkpoint / OPTIMIZER_DIRECTORY)

    @property
    def peak_flops(self) -> float:
        return self.world.world_size * get_peak_flops(self.policy.device, self.policy.is_bf16)

    def serve_master(self) -> None:
        """Run the calls that the master broadcasts, until it broadcasts None. Only the other ranks call this."""
        for method_name, args, kwargs in iter(self.world.broadcast_object, None):
            getattr(self, method_name)(*args, **kwargs)

    @_run_on_every_rank
    def train_step(self, samples: Sequence[TrainingSample]) -> UpdateMetrics:
        return self.trainer.train_step(samples)

    @_run_on_every_rank
    def gather_weights(self, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
        """Return the adapter's or the full model's weights, unsharded and in the master's main memory.

        Trainable weights are cast to `dtype`. A tied weight appears once, under its first name.
        """
        state = self.trainer.parameters if self.has_adapter else self.policy.model.state_dict(keep_vars=True)
        first_name_by_tensor = {id(tensor): name for name, tensor in reversed(state.items())}
        weights = {}
        for name in first_name_by_tensor.values():
            tensor = parallel.gather_full_tensor(state[name].detach())
            if self.world.is_master:
                weights[name] = tensor.to("cpu", dtype if state[name].requires_grad else None)
        return weights

    def export_for_vllm(self, directory: Path) -> None:
        """Write the weights for a weight update: in the sampling dtype, under the names of the base model's files."""
        weights = self.gather_weights(torch.bfloat16 if self.policy.is_bf16 else None)
        self.policy.model.save_pretrained(directory, state_dict=weights)
        if self.has_adapter:
            self._restore_original_names(directory / ADAPTER_WEIGHTS_FILE)

    def save_checkpoint(self, directory: Path) -> None:
        """Write the weights and the tokenizer in the format of transformers or PEFT, and the optimizer state."""
        self.policy.model.save_pretrained(directory, state_dict=self.gather_weights())
        self.policy.tokenizer.save_pretrained(directory)
        if self.trainer.optimizer.state:
            self._save_optimizer(directory.absolute() / OPTIMIZER_DIRECTORY)

    @_run_on_every_rank
    @torch.no_grad()
    def perturb_adapter(self, noise_std: float) -> None:
        """Add Gaussian noise to the adapter, replacing any earlier noise. A `noise_std` of 0 restores it exactly."""
        generator = torch.Generator().manual_seed(0)
        for name, weight in self.trainer.parameters.items():
            if "lora_B" not in name:
                continue
            weight.copy_(self._unperturbed_weights.pop(name, weight))
            if noise_std:
                self._unperturbed_weights[name] = weight.clone()
                noise = noise_std * torch.randn(weight.shape, generator=generator)
                weight += parallel.distribute_like(noise, weight)

    @_run_on_every_rank
    def _save_optimizer(self, directory: Path) -> None:
        save_optimizer_state(self.trainer, self.world, directory)

    def _restore_original_names(self, adapter_file: Path) -> None:
        """Undo transformers' renaming of the text half of a model such as Qwen3.5, which PEFT keeps in its file."""
        converted = {
            name.removeprefix(_PEFT_PREFIX): weight.clone() for name, weight in load_file(adapter_file).items()
        }
        original = revert_weight_conversion(self.policy.base_model, converted)
        save_file({_PEFT_PREFIX + name: weight for name, weight in original.items()}, adapter_file)


@contextlib.contextmanager
def open_master_learner(base_name: str, checkpoint: Path | None, config: Config, world: World) -> Iterator[Learner]:
    """Start the learner on every rank, yield the master's, and stop the other ranks afterwards.

    After an exception they are not told to stop: they may be inside a collective, and the launcher terminates them.
    """
    world.init_process_group(resolve_device(config.model.device).type)
    world.broadcast_object((base_name, checkpoint.absolute() if checkpoint else None))
    yield Learner(base_name, checkpoint, config, world)
    world.broadcast_object(None)
    world.close()


def run_worker_rank(config: Config, world: World) -> None:
    """Run a rank other than the master, until the master leaves `open_master_learner`."""
    world.init_process_group(resolve_device(config.model.device).type)
    ignore_stop_signals()  # This is safe only once connected, when the master's exit also ends this rank.
    base_name, checkpoint = world.broadcast_object()
    Learner(base_name, checkpoint, config, world).serve_master()
    world.close()
