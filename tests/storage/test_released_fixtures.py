"""Everything that an earlier release stored loads in this one. A release's archives are never regenerated."""

import asyncio
import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from orchestrator import api
from orchestrator.builders.workers import build_worker
from orchestrator.config import Config, WorkerConfig
from orchestrator.storage.library_access import open_library
from orchestrator.storage.run_directory import RunDirectory
from skills.cards import Reason
from tests.support import FIXTURES, run_cli

RUN_NAMES = ["lora", "default", "family", "built_in"]
"""LoRA on a local model, a run in its default directory, a user's `Family` subclass, and `code` with `textcraft`."""


@pytest.fixture(params=sorted(FIXTURES.glob("stored-*.tar.gz")), ids=lambda path: path.name)
def stored_outputs(request, tmp_path, monkeypatch):
    """Unpack a release's run, library export and agent, migrate the library, and return that release's outputs."""
    shutil.unpack_archive(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)
    run_cli("db", "upgrade", "--db", "run")
    return json.loads((tmp_path / "then.json").read_text())


def assert_same_history(database, expected_history):
    """A later release may add keys to an entry."""
    history = json.loads(run_cli("skills", "history", "--db", database, "--json"))
    for entry, expected_entry in zip(history, expected_history, strict=True):
        assert entry.items() >= expected_entry.items()


def test_migrated_library_keeps_its_history(stored_outputs):
    assert_same_history("run", stored_outputs["history"])


def test_migrated_library_keeps_its_evidence(stored_outputs):
    skill = json.loads(run_cli("skills", "show", "red-code", "--db", "run", "--json"))
    assert skill["evidence"] == stored_outputs["evidence"]


def test_stored_library_export_imports_with_its_history(stored_outputs):
    database_url = "sqlite:///shelf.sqlite"
    run_cli("skills", "import", "skills.jsonl", "--db", database_url)
    assert_same_history(database_url, stored_outputs["history"])


def test_migrated_run_has_a_report(stored_outputs):
    run_cli("report", "run")
    assert Path("run/report.html").is_file()


def test_migrated_run_gets_the_same_success(stored_outputs):
    scores = api.evaluate(["run_dir=run", "eval.skills=without"])["scores"]
    assert scores[0]["success"] == stored_outputs["success"]


def test_stored_agent_with_a_team_gives_the_same_reply(stored_outputs):
    assert api.solve("red safe 1", "agent").tree.nodes[0].steps[0].reply == stored_outputs["reply"]


def test_migrated_run_resumes(stored_outputs):
    run_directory = RunDirectory(Path("run"))
    earlier_metrics = run_directory.read_metrics()
    assert "Resuming run after cycle 4" in run_cli("train", *stored_outputs["overrides"], "cycles=5")
    assert run_directory.read_metrics()[:-1] == earlier_metrics


@pytest.fixture
def recorded_outputs(tmp_path, monkeypatch):
    """Unpack runs, exports and a team that were trained under the built-in prompts, and return 0.1.0's outputs.

    The archive holds `make.py`, which generated it. Its saved configs have absolute paths, which are rebased here.
    """
    shutil.unpack_archive(FIXTURES / "trained-0.1.0.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    records = json.loads((tmp_path / "then.json").read_text())
    for config_path in tmp_path.rglob("config.yaml"):
        config_path.write_text(config_path.read_text().replace(records["root"], str(tmp_path)))
    return records


def assert_same_solutions(directory, expected_solutions):
    with api.Solver(directory) as solver:
        for expected in expected_solutions:
            solution = solver.solve(**expected["problem"])
            for node, expected_node in zip(solution.tree.nodes, expected["nodes"], strict=True):
                prompt_length = expected_node["prompt_length"]
                assert list(node.tokens[:prompt_length]) == expected_node["tokens"][:prompt_length]
                assert [[step.reply, step.output] for step in node.steps] == expected_node["steps"]
                assert list(node.tokens) == expected_node["tokens"]
            assert solution.value == expected["value"]


def get_system_prompts(solutions):
    return {tuple(node["tokens"][: node["system_length"]]) for solution in solutions for node in solution["nodes"]}


@pytest.mark.parametrize("name", RUN_NAMES)
def test_stored_run_reads_and_writes_the_same_tokens(recorded_outputs, name):
    run = recorded_outputs["runs"][name]
    assert_same_solutions(run["directory"], run["solutions"])


@pytest.mark.parametrize("name", ["family", "built_in"])
def test_stored_export_reads_and_writes_the_same_tokens_without_its_sources(recorded_outputs, name):
    shutil.rmtree(name)
    for file_name in ("vaults.py", "code.jsonl", "textcraft.jsonl"):
        Path(file_name).unlink()
    export = recorded_outputs["exports"][name]
    assert_same_solutions(export["directory"], export["solutions"])


@pytest.mark.parametrize("name", ["lora", "family", "built_in"])
def test_new_export_of_a_stored_run_reads_and_writes_the_same_tokens(recorded_outputs, name):
    run = recorded_outputs["runs"][name]
    assert_same_solutions(api.export(run["directory"], "new_agent"), run["solutions"])


@pytest.mark.parametrize("name", ["lora", "family"])
def test_stored_run_gets_the_same_scores(recorded_outputs, name):
    run = recorded_outputs["runs"][name]
    (row,) = api.evaluate([f"run_dir={run['directory']}", "eval.skills=without"])["scores"]
    (expected,) = run["scores"]
    for key in ("tasks", "success", "depth", "steps", "tokens"):
        assert row[key] == expected[key]


@pytest.mark.parametrize("name", RUN_NAMES)
def test_stored_run_resumes_under_its_stored_prompts(recorded_outputs, name):
    run = recorded_outputs["runs"][name]
    run_directory = RunDirectory(Path(run["directory"]))
    earlier_metrics = run_directory.read_metrics()
    expected_prompts = get_system_prompts(run["solutions"])

    assert f"Resuming {run['directory']} after cycle 1" in run_cli("train", *run["overrides"], "cycles=2")

    assert run_directory.read_metrics()[:-1] == earlier_metrics
    for split in ("train", "test"):
        nodes = pq.read_table(run_directory.get_trees_path(split, 2)).to_pylist()
        assert nodes
        assert {tuple(node["tokens"][: node["skill_span"][0]]) for node in nodes} <= expected_prompts
    for decision in open_library(run["directory"]).load_decisions():
        if decision.cycle == 2 and decision.reason is Reason.DISTILLED:  # The recorded prompts predate this card.
            run_cli("skills", "withdraw", decision.card.name, "--db", run["directory"])
    with api.Solver(run["directory"]) as solver:  # Resuming has rewritten the saved config.
        for expected in run["solutions"]:
            root = solver.solve(**expected["problem"]).tree.nodes[0]
            length = root.steps[1].start
            assert list(root.tokens[:length]) == expected["nodes"][0]["tokens"][:length]


def test_stored_team_gets_the_same_scores(recorded_outputs):
    rows = json.loads(run_cli("team", "eval", "run_dir=team", "--json"))
    expected_losses = {row["talk"]: row["loss"] for row in recorded_outputs["team"]["scores"]}
    assert {row["talk"]: row["loss"] for row in rows} == pytest.approx(expected_losses, rel=1e-3)


def test_stored_team_gives_the_same_reply_as_a_worker(recorded_outputs):
    expected = recorded_outputs["team"]
    response = asyncio.run(
        build_worker(WorkerConfig(team="team"), "workers.team", Config()).answer_prompt(expected["prompt"])
    )
    assert (response.text, response.token_count) == (expected["text"], expected["tokens"])


def test_stored_team_resumes_to_the_same_links(recorded_outputs):
    last_checkpoint = RunDirectory(Path("team")).get_checkpoint_path(6)
    expected_links = load_file(last_checkpoint / "links.safetensors")
    shutil.rmtree(last_checkpoint)

    assert "Resuming team after step 4" in run_cli("team", "train", *recorded_outputs["team"]["overrides"])

    assert_close(load_file(last_checkpoint / "links.safetensors"), expected_links, atol=2e-5, rtol=0)
