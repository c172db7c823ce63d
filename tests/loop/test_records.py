"""What a training run stores and reports: checkpoints, trees, metrics, wandb records, the probe and `compare`."""

import json
import re

import datasets
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples.locks import COLOURS
from orchestrator.reporting.workspace import build_workspace
from orchestrator.storage.run_directory import RunDirectory
from tests.locks import build_overrides, run_training
from tests.reporting import offline
from tests.support import read_metric_rows, run_cli

pytestmark = pytest.mark.xdist_group("loop")


@pytest.fixture(scope="module")
def tree_dataset(trained_run, tmp_path_factory):
    return datasets.load_dataset(str(trained_run / "trees"), cache_dir=str(tmp_path_factory.mktemp("datasets")))


@pytest.fixture(scope="module")
def wandb_rows(trained_run):
    return offline.read_history(trained_run)


def test_trees_load_as_a_dataset(tree_dataset):
    assert len(tree_dataset["train"]) == 60 * 8 * 4


def test_stored_test_trees_have_no_skills_and_no_training_tasks(tree_dataset):
    assert not any(tree_dataset["test"]["skills"])
    assert set(tree_dataset["test"]["task_id"]).isdisjoint(tree_dataset["train"]["task_id"])


def test_checkpoint_reproduces_a_stored_reply_in_transformers(trained_run, tree_dataset):
    checkpoint_path = RunDirectory(trained_run).get_checkpoint_path(60)
    node = tree_dataset["test"][-1]
    step = node["steps"][0]
    prompt = torch.tensor([node["tokens"][: step["start"]]])
    model = AutoModelForCausalLM.from_pretrained(checkpoint_path)
    tokens = model.generate(prompt, max_new_tokens=len(step["logprobs"]))
    assert AutoTokenizer.from_pretrained(checkpoint_path).decode(tokens[0, step["start"] :]) == step["reply"]


def test_skills_list_accepts_a_run_directory(trained_run):
    skills = json.loads(run_cli("skills", "list", "--db", trained_run, "--json"))
    expected = [(f"{colour}-key", "withdrawn") for colour in sorted(COLOURS)]
    assert [(skill["name"], skill["state"]) for skill in skills] == expected


def test_skills_list_accepts_a_database_url(trained_run):
    assert "absorbed" in run_cli("skills", "list", "--db", f"sqlite:///{trained_run}/library.sqlite")


def test_skills_show_quotes_the_source_failure_and_the_evidence(trained_run):
    skill = json.loads(run_cli("skills", "show", "red-key", "--db", trained_run, "--json"))
    assert skill["failures"][0]["saw"] == skill["do"]
    assert skill["evidence"]["when decided"]["hidden"] >= 0.5


@pytest.mark.parametrize("phase", ["rollout", "update", "publish", "skills", "evaluation", "save"])
def test_metrics_time_each_phase(trained_run, phase):
    assert read_metric_rows(trained_run)[8][f"seconds/{phase}"] > 0


def test_metrics_report_throughput(trained_run):
    row = read_metric_rows(trained_run)[8]
    assert row["speed/trained_tokens_per_s"] == row["update/unique_tokens"] / row["seconds/update"]
    assert 0 < row["speed/mfu"] < 1
    assert row["speed/sampled_tokens_per_s"] > 0
    assert "train/truncated_share" in row


def test_probe_projects_the_run_and_writes_no_files(warm_overrides, tmp_path, capsys):
    run_training(tmp_path / "run", *warm_overrides, "probe=true", "cycles=5000")
    output = capsys.readouterr().out
    assert re.search(r"success +0\.\d\d over 32 known", output)
    assert re.search(r"with signal +\d+% of 8", output)
    assert re.search(r"peak memory +\d", output)
    assert float(re.search(r"(\S+) hours for 5000", output)[1]) > 0
    assert not list(tmp_path.iterdir())


def test_compare_tabulates_and_plots_the_ablation_sweep(warm_overrides, tmp_path):
    overrides = [item for item in build_overrides(tmp_path, *warm_overrides) if not item.startswith("rollout.trees")]
    run_cli("train", "experiment=ablation", *overrides, "rollouts=120", "eval_every=1", "seed=0,1")
    rows = json.loads(run_cli("compare", tmp_path, "--json"))
    expected = [(recipe, 2, 120) for recipe in ("default", "paper", "rao")]
    assert [(row["setting"], row["runs"], row["at_rollouts"]) for row in rows] == expected
    assert all(row["low"] <= row["success"] <= row["high"] for row in rows)
    assert (tmp_path / "comparison.png").read_bytes().startswith(b"\x89PNG")


def test_wandb_has_data_for_every_workspace_panel(wandb_rows):
    workspace = build_workspace("team", "r2orch")
    assert workspace._to_model()
    logged_keys = {key for row in wandb_rows for key in row}
    for section in workspace.sections:
        for panel in section.panels:
            pattern = getattr(panel, "metric_regex", None) or f"^{panel.table_name}"
            assert any(re.search(pattern, key) for key in logged_keys), panel


def test_wandb_uses_the_cycle_as_its_step_metric(trained_run, wandb_rows):
    assert all("cycle" in row for row in wandb_rows)
    assert any(metric.step_metric == "cycle" for metric in offline.read_records_of_kind(trained_run, "metric"))


def test_wandb_receives_the_library_as_an_artifact(trained_run):
    assert "skill-library" in [artifact.type for artifact in offline.read_records_of_kind(trained_run, "artifact")]


def test_wandb_receives_the_success_with_and_without_skills(wandb_rows):
    assert any(row.get("with_skills/success", 0) > row.get("zero_skill/success", 1) for row in wandb_rows)
