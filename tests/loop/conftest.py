"""Fixtures for end-to-end runs, with real gradients, a real sandbox and a real library. All share one warm start."""

import pytest

from tests import locks


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory):
    """Return the directory of a run that was trained until it absorbed all its skills."""
    run_dir = tmp_path_factory.mktemp("trained_run")
    locks.run_training(run_dir, "cycles=60", "eval_every=6", "commit_every=30", "wandb.mode=offline")
    return run_dir


@pytest.fixture(scope="session")
def warm_model_path(trained_run):
    return trained_run / "warm_start"


@pytest.fixture(scope="session")
def warm_model_overrides(warm_model_path):
    """Return the overrides that start a run from the shared warm start."""
    return f"model.name={warm_model_path}", "warm_start.trees=0"


@pytest.fixture(scope="session")
def warm_overrides(warm_model_overrides):
    """Also raise the significance level, so that a few cycles include trials, admissions and internalisation."""
    return *warm_model_overrides, "skills.alpha=0.6"
