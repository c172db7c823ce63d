"""Runs the commands in the docs. A tiny model from scratch replaces the one that the guide downloads."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from orchestrator.overrides.composition import compose_config
from tests.support import ROOT, run_cli

GUIDE = (ROOT / "docs/guide.md").read_text()
TINY_MODEL_OVERRIDES = [
    "model=tiny",
    "warm_start.trees=100",
    "warm_start.steps=150",
    "warm_start.lr=3e-3",
    "warm_start.batch=8",
    "cycles=1",
]
DOCUMENTED_TRAIN_COMMANDS = sorted(
    line for page in ROOT.glob("docs/*.md") for line in re.findall(r"(?m)^    r2orch (.*train .*)", page.read_text())
)


@pytest.fixture(params=[TINY_MODEL_OVERRIDES, pytest.param([], marks=pytest.mark.slow)], ids=["tiny", "as written"])
def train_overrides(request, tmp_path, monkeypatch):
    """Change to a directory with a copy of examples/, and return the overrides to add to `r2orch train`."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    return request.param


def run_guide_section(heading, train_overrides):
    """Run the shell commands under `heading`, and return the output of each `r2orch` command by its first word.

    The run and the examples are deleted before `solve`, since an exported agent must not need them.
    """
    section = GUIDE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    tasks_variable = ""
    outputs = {}
    for line in "".join(re.findall(r"```sh\n(.*?)```", section, re.DOTALL)).splitlines():
        program, *arguments = shlex.split(line.replace("$TASKS", tasks_variable))
        if program.startswith("TASKS="):
            tasks_variable = program.removeprefix("TASKS=")
        elif program == "echo":
            text, _, path = arguments
            Path(path).write_text(text)
        else:
            command = arguments[0]
            if command == "train":
                arguments += train_overrides
            elif command == "solve":
                shutil.rmtree("runs")
                shutil.rmtree("examples")
            outputs[command] = run_cli(*arguments)
    return outputs


def count_passed_references(check_output):
    return json.loads(check_output.splitlines()[-1])["reference_passed"]


def test_guide_trains_and_exports_an_agent_from_a_csv_file(train_overrides):
    outputs = run_guide_section("From a CSV file", train_overrides)
    assert count_passed_references(outputs["tasks"]) == 60
    assert outputs["solve"].strip() in ("billing", "login", "shipping")


def test_guide_trains_and_exports_an_agent_from_an_environment_class(train_overrides, capsys):
    outputs = run_guide_section("From an environment", train_overrides)
    assert count_passed_references(outputs["tasks"]) == 200
    assert re.search(r"single +without +stockroom +all +yes +20 +\d\.\d\d \(", outputs["eval"])
    assert outputs["solve"].strip().isdigit()
    exec(re.search(r"```python\n(.*?)```", GUIDE, re.DOTALL)[1])
    assert re.fullmatch(r"True \d+\n", capsys.readouterr().out)


@pytest.mark.parametrize("line", DOCUMENTED_TRAIN_COMMANDS)
def test_documented_train_command_uses_valid_settings(line):
    command_group, _, arguments = line.partition("train ")
    overrides = [argument for argument in shlex.split(arguments) if argument != "-m"]
    first_job_overrides = [re.sub(r"^([\w.]+=[^\[,]*),.*", r"\1", override) for override in overrides]
    assert compose_config(first_job_overrides, "team_training" if command_group else "config").tasks.family
