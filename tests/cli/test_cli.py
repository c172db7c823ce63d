import json
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from orchestrator.errors import UsageError
from tests.support import FIXTURES, ROOT, run_cli, run_cli_subprocess, run_subprocess, write_jsonl_rows


def test_tasks_check_names_a_task_whose_reference_fails(tmp_path):
    row = json.loads((FIXTURES / "textcraft.jsonl").read_text().splitlines()[0])
    row["misc"]["initial_inventory"] = {}
    task_path = write_jsonl_rows(tmp_path / "bad.jsonl", row)
    process = run_cli_subprocess("tasks", "check", "tasks=textcraft", f"tasks.path={task_path}", check=False)
    assert process.returncode == 1
    assert "bad.jsonl:1: the reference fails" in process.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train cylces=3", "cylces"),
        ("train +update.rl=3", "update.rl"),
        ("train cycles=many", "cycles"),
        ("train skills.margin=2", "skills.margin: Input should be less than 1"),
        ("train tasks=chess", "textcraft"),
        ("train tasks=textworld", "set tasks.path|`textworld` extra"),
        ("train tasks=math tasks.path=missing.jsonl", "no file or directory missing.jsonl"),
        ("train model=pretrained", "model.name"),
        ("train -m seed=0,1 --cfg job", "leave out -m"),
        ("skills list --db nowhere", "neither a run directory nor a URL"),
        ("skills list --db sqlite:///nowhere.sqlite", "no library"),
    ],
)
def test_invalid_input_exits_with_2_and_one_line_and_writes_no_files(tmp_path, arguments, cause):
    process = run_cli_subprocess(*arguments.split(), cwd=tmp_path, check=False)
    assert process.returncode == 2, process.stderr
    (message,) = process.stderr.splitlines()
    assert re.search(cause, message)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "command",
    [
        "eval model=smollm2 tasks=math update.lr=0.1",
        "eval tasks=math eval.api.url=http://127.0.0.1:1 sampler.batch=2",
        "train eval.samples=4",
        "tasks check tasks=safes cycles=3",
        "team train team=sequential tasks=math rollout.groups=2",
    ],
)
def test_command_rejects_a_setting_that_it_would_ignore(command):
    key = command.split()[-1].partition("=")[0]
    with pytest.raises(UsageError, match=f"does not use the setting {key}"):
        run_cli(*command.split())


def test_missing_model_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"/no/such/model is neither a directory nor a model"):
        run_cli("train", "model=/no/such/model", f"run_dir={tmp_path}")


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "reasoning_gym", None)
    with pytest.raises(UsageError, match="need the `reasoning-gym` extra"):
        run_cli("tasks", "check", "tasks=reasoning_gym")


def test_exit_prints_nothing_to_stderr_after_importing_the_torch_compiler():
    code = "import torch._dynamo; from orchestrator.cli.app import main; main()"
    process = run_subprocess(sys.executable, "-c", code, "--help")
    assert "train" in process.stdout
    assert process.stderr == ""


def test_wheel_is_complete_and_finds_its_configs_and_migrations_from_any_directory(tmp_path):
    ignore_artifacts = shutil.ignore_patterns(".*", "runs", "*.egg-info", "build")
    checkout = shutil.copytree(ROOT, tmp_path / "checkout", ignore=ignore_artifacts)
    run_subprocess(
        sys.executable, "-c", "from setuptools.build_meta import build_wheel; build_wheel('..')", cwd=checkout
    )
    site_packages = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site_packages)
        assert {str(path.relative_to(ROOT)) for path in ROOT.glob("orchestrator/**/*.py")} <= set(wheel.namelist())

    code = "import r2orch_conf, r2orch_migrations; print(r2orch_conf, r2orch_migrations); import orchestrator.__main__"
    for cwd, arguments in [(checkout, "tasks check"), (tmp_path, "db upgrade --db sqlite:///new.sqlite")]:
        process = subprocess.run(
            [sys.executable, "-c", code, *arguments.split()],
            cwd=cwd,
            env={"PYTHONPATH": str(site_packages)},
            capture_output=True,
            text=True,
        )
        assert process.returncode == 0, process.stderr
        assert process.stdout.count(str(site_packages)) == 2
