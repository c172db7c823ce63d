"""Pins the keys of a team's checkpoint. They derive from the attribute names and the order of the link modules."""

import tarfile
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch import nn

from orchestrator.latent.links import InnerLink, OuterLink

RELEASED_ARCHIVE = Path(__file__).parents[1] / "fixtures" / "trained-0.1.0.tar.xz"
RELEASED_CHECKPOINT = "team/checkpoints/cycle-000004"
RELEASED_WIDTH = 24
INNER_KEYS = [
    *("mlp.0.weight", "mlp.0.bias", "mlp.1.weight", "mlp.1.bias", "mlp.3.weight", "mlp.3.bias"),
    *("norm.weight", "norm.bias"),
]
OUTER_KEYS = ["straight.weight", "straight.bias", *INNER_KEYS]


@pytest.fixture(scope="module")
def released_checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released_team")
    with tarfile.open(RELEASED_ARCHIVE) as archive:
        archive.extractall(directory, [member for member in archive if member.name.startswith(RELEASED_CHECKPOINT)])
    return directory / RELEASED_CHECKPOINT


def build_outer_links():
    names = ("learner_to_expert", "expert_to_learner")
    return nn.ModuleDict({name: OuterLink(RELEASED_WIDTH, RELEASED_WIDTH, 1.0) for name in names})


def test_inner_link_keeps_its_parameter_names_and_order():
    assert [name for name, _ in InnerLink(4, 1.0).named_parameters()] == INNER_KEYS


def test_outer_link_keeps_its_parameter_names_and_order():
    assert [name for name, _ in OuterLink(4, 6, 1.0).named_parameters()] == OUTER_KEYS


def test_released_links_have_the_current_keys(released_checkpoint):
    inner_keys = {f"inner.of_{member}.{key}" for member in ("expert", "learner") for key in INNER_KEYS}
    outer_keys = {f"outer.{key}" for key in build_outer_links().state_dict()}

    assert load_file(released_checkpoint / "links.safetensors").keys() == inner_keys | outer_keys


def test_released_optimizer_state_is_indexed_in_the_current_parameter_order(released_checkpoint):
    state = load_file(released_checkpoint / "optimizer.safetensors")
    expected_shapes = [parameter.shape for parameter in build_outer_links().parameters()]

    assert [state[f"{index}.exp_avg"].shape for index in range(len(expected_shapes))] == expected_shapes
