"""Runs under torchrun. Compares DDP and FSDP on two ranks with a single rank, and prints the errors as JSON."""

import copy
import itertools
import json
import sys
from pathlib import Path

import torch

import orchestrator.models.policy
import orchestrator.trainer.parallel
from orchestrator.config import Config
from orchestrator.trainer.learner import Learner
from orchestrator.trainer.parallel import gather_full_tensor
from orchestrator.trainer.world import World, get_world
from tests.trainer.batches import make_branching_samples


def flatten_tensors(tensors):
    return torch.cat([gather_full_tensor(tensor.detach()).flatten() for tensor in tensors])


def compute_gradient(learner, samples):
    metrics = learner.trainer.accumulate_gradients(samples)
    gradient = flatten_tensors(weight.grad for weight in learner.trainer.parameters.values())
    learner.trainer.optimizer.zero_grad()
    return gradient, metrics


def run_on_master(learner, action):
    """Call `action` on the master, while the other rank serves the calls that it broadcasts."""
    if learner.world.is_master:
        action()
        learner.world.broadcast_object(None)
    else:
        learner.serve_master()


def measure_gradient_error(single_rank, distributed, samples):
    expected, expected_metrics = compute_gradient(single_rank, samples)
    actual, actual_metrics = compute_gradient(distributed, samples)
    assert actual_metrics.raw_tokens == expected_metrics.raw_tokens
    assert abs(actual_metrics.sampler_kl / expected_metrics.sampler_kl - 1) < 0.05
    return ((actual - expected).norm() / expected.norm()).item()


def measure_resume_error(learner, checkpoint, config):
    """Return the distance between the weights after a second step, with and without resuming before it."""
    samples = make_branching_samples()

    def train_and_save():
        learner.train_step(samples)
        learner.perturb_adapter(1.0)
        learner.perturb_adapter(noise_std=0.0)
        learner.save_checkpoint(checkpoint)
        learner.train_step(samples[:4])

    run_on_master(learner, train_and_save)
    resumed = Learner(learner.base_name, checkpoint, config, learner.world)
    run_on_master(resumed, lambda: resumed.train_step(samples[:4]))
    expected = flatten_tensors(learner.trainer.parameters.values())
    return (flatten_tensors(resumed.trainer.parameters.values()) - expected).norm().item()


def force_bf16(enabled):
    for module in (orchestrator.models.policy, orchestrator.trainer.parallel):
        module.uses_bf16 = lambda device: enabled


def main():
    directory = Path(sys.argv[1])
    world = get_world()
    world.init_process_group("cpu")
    samples = make_branching_samples()
    errors = {}
    for dtype, parallel_mode, lora_rank in itertools.product(("fp32", "bf16"), ("ddp", "fsdp"), (0, 4)):
        force_bf16(dtype == "bf16")
        config = Config()
        config.model.lora_rank = lora_rank
        config.update.parallel = parallel_mode
        config.update.micro_batch_tokens = 40
        config.update.lr = 1e-2
        single_rank = Learner(str(directory / "model"), None, copy.deepcopy(config), World())
        distributed = Learner(str(directory / "model"), None, copy.deepcopy(config), world)

        name = f"{dtype} {parallel_mode} {lora_rank}"
        errors[f"{name}, uneven split"] = measure_gradient_error(single_rank, distributed, samples)
        errors[f"{name}, idle rank"] = measure_gradient_error(single_rank, distributed, samples[:1])
        errors[f"{name}, resumed"] = measure_resume_error(distributed, directory / name, config)
    if world.is_master:
        print(json.dumps(errors))
    world.close()


if __name__ == "__main__":
    main()
