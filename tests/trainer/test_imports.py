"""Checks that the modules that import TRL suppress its side effects."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.xdist_group("imports")

IMPORT_SCRIPT = """
import orchestrator.models.fused_head, orchestrator.trainer.trainer, orchestrator.warm_start.sft
with open("import_order", "a") as log:
    log.write("trainer\\n")
import vllm
"""
VLLM_MODULE = """
with open("import_order", "a") as log:
    log.write("vllm\\n")
"""


@pytest.fixture(scope="module")
def import_process(tmp_path_factory):
    """Import every module that imports TRL and then a stub of vLLM, in a new interpreter."""
    directory = tmp_path_factory.mktemp("imports")
    (directory / "vllm.py").write_text(VLLM_MODULE)
    process = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", IMPORT_SCRIPT],
        cwd=directory,
        env=os.environ | {"WANDB_MODE": "offline"},  # transformers then prints a notice on import.
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process, (directory / "import_order").read_text().split()


def test_importing_trl_does_not_import_vllm(import_process):
    process, import_order = import_process
    assert import_order == ["trainer", "vllm"], process.stderr


def test_importing_trl_writes_nothing_to_standard_output(import_process):
    process, _ = import_process
    assert process.stdout == "", process.stderr
