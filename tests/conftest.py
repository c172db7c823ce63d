import contextlib
import os
import uuid

import pytest
import torch
from hypothesis import settings

import orchestrator  # noqa: F401  (This disables telemetry before any library reads its settings.)
from orchestrator.config import Limits, SandboxConfig
from orchestrator.sandbox.factory import open_sandbox
from tests.postgres import find_postgres_bin_directory, run_postgres_server

torch.set_num_threads(1)  # The tests run in two processes.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    if not config.option.markexpr.startswith("gpu"):  # The other tests expect float32 and bitwise equal results.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session")
def sandbox():
    with contextlib.closing(open_sandbox(SandboxConfig(), Limits())) as session_sandbox:
        yield session_sandbox


@pytest.fixture(scope="session")
def postgres_server():
    if not find_postgres_bin_directory():
        pytest.skip("PostgreSQL's server is not installed")
    with run_postgres_server() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    """Return the URL of an empty database."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/library.sqlite"
    return request.getfixturevalue("postgres_server").create_database(f"test{uuid.uuid4().hex}")
