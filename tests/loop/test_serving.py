"""Evaluates, exports and solves with freshly trained runs."""

import shutil

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from orchestrator import api
from orchestrator.errors import UsageError
from orchestrator.storage.run_directory import RunDirectory
from tests.crash_injection import read_tensor_bytes
from tests.locks import run_training
from tests.support import read_metric_rows

pytestmark = pytest.mark.xdist_group("loop")


@pytest.fixture(scope="module")
def two_cycle_run(warm_overrides, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("two_cycles")
    run_training(run_dir, *warm_overrides, "cycles=2")
    return run_dir


@pytest.fixture(scope="module")
def mixture_scores(two_cycle_run):
    return api.evaluate([f"run_dir={two_cycle_run}", "tasks.mix=[{family:safes,heldout:3}]"])["scores"]


def test_evaluation_has_a_row_for_each_skill_condition_and_family(mixture_scores):
    assert [(row["skills"], row["family"], row["trained_on"], row["tasks"]) for row in mixture_scores] == [
        ("with", "locks", True, 6),
        ("with", "safes", False, 3),
        ("without", "locks", True, 6),
        ("without", "safes", False, 3),
    ]


def test_evaluation_with_skills_shows_the_cards_in_use(mixture_scores):
    assert mixture_scores[0]["success"] > 0.6


def test_evaluation_without_skills_reproduces_the_zero_skill_success(two_cycle_run, mixture_scores):
    assert mixture_scores[2]["success"] == read_metric_rows(two_cycle_run)[2]["zero_skill/success"] < 0.5


@pytest.mark.usefixtures("mixture_scores")
def test_earlier_checkpoint_is_evaluated_in_a_separate_directory(two_cycle_run):
    summary = api.evaluate([f"run_dir={RunDirectory(two_cycle_run).get_checkpoint_path(1)}"])
    assert summary["scores"][0]["tasks"] == 6
    assert len(list(two_cycle_run.glob("evals/*"))) == 2


def test_export_rejects_a_directory_that_is_not_empty(two_cycle_run, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="already exists"):
        api.export(two_cycle_run, tmp_path)


def test_exported_lora_agent_reproduces_its_deleted_run(warm_overrides, warm_model_path, tmp_path):
    run_dir = tmp_path / "run"
    run_training(run_dir, *warm_overrides, "model.lora_rank=4", "cycles=5", "update.lr=5e-3")
    expected_root = api.solve("red 0", run_dir).tree.nodes[0]
    agent_path = shutil.move(api.export(run_dir, tmp_path / "agent"), tmp_path / "moved")
    shutil.rmtree(run_dir)

    root = api.solve("red 0", agent_path).tree.nodes[0]
    assert root == expected_root
    assert root.skills == ("red-key",)
    merged_weights = read_tensor_bytes(agent_path / "model.safetensors")
    base_weights = read_tensor_bytes(warm_model_path / "model.safetensors")
    assert merged_weights.keys() == base_weights.keys()
    assert merged_weights != base_weights


def test_exported_agent_is_told_to_delegate_only_if_max_depth_allows(warm_overrides, tmp_path):
    run_dir = tmp_path / "run"
    run_training(run_dir, *warm_overrides, "cycles=0", "rollout.instructions=null", "limits.context_tokens=2000")
    agent_path = api.export(run_dir, tmp_path / "agent")
    tokenizer = AutoTokenizer.from_pretrained(agent_path)
    for max_depth in (0, 1):
        with api.Solver(agent_path, [f"limits.max_depth={max_depth}", "limits.steps=1"]) as solver:
            root_text = tokenizer.decode(solver.solve("red 0").tree.nodes[0].tokens)
        assert ("launch_subagent" in root_text) == (max_depth > 0)


def test_adapter_results_are_not_reused_after_the_base_model_changes(warm_overrides, warm_model_path, tmp_path):
    base_path = shutil.copytree(warm_model_path, tmp_path / "base")
    run_training(tmp_path / "run", *warm_overrides, f"model.name={base_path}", "model.lora_rank=4", "cycles=0")
    first_directory = api.evaluate([f"run_dir={tmp_path}/run"])["folder"]
    weights_path = base_path / "model.safetensors"
    save_file({name: weight / 2 for name, weight in load_file(weights_path).items()}, weights_path)
    assert api.evaluate([f"run_dir={tmp_path}/run"])["folder"] != first_directory
