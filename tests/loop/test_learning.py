import contextlib
import io
import json
from statistics import fmean

import pyarrow.parquet as pq
import pytest
import torch

from orchestrator.errors import Outage, UsageError
from orchestrator.storage.library_access import open_library
from orchestrator.storage.run_directory import RunDirectory
from tests.crash_injection import read_run_contents
from tests.locks import run_training
from tests.support import read_metric_rows, run_cli

pytestmark = pytest.mark.xdist_group("loop")
TREES_PER_CYCLE = 8 * 4


def read_summary(run_dir):
    return json.loads((run_dir / "summary.json").read_text())


def test_zero_skill_success_rises_from_0_to_1(trained_run):
    assert read_summary(trained_run)["zero_skill_success"] == {"first": 0, "last": 1}


def test_every_extracted_skill_is_admitted_and_then_absorbed(trained_run):
    expected = {"distilled": 3, "admitted": 3, "withdrawn": 3, "absorbed": 3, "in_use": 0}
    assert read_summary(trained_run)["skills"] == expected


def test_summary_counts_cycles_and_rollouts(trained_run):
    summary = read_summary(trained_run)
    assert (summary["cycles"], summary["rollouts"]) == (60, 60 * TREES_PER_CYCLE)


def test_sampler_logprobs_match_the_trainer_in_every_cycle(trained_run):
    assert all(row["update/sampler_kl"] < 1e-6 for row in read_metric_rows(trained_run)[1:])


def test_no_skill_is_extracted_from_a_heldout_task(trained_run):
    decisions = open_library(str(trained_run)).load_decisions()
    source_task_ids = {task_id for decision in decisions for task_id in decision.card.sources}
    heldout_nodes = pq.read_table(RunDirectory(trained_run).get_trees_path("test", 0)).to_pylist()
    assert source_task_ids
    assert not any(node["success"] for node in heldout_nodes)
    assert source_task_ids.isdisjoint(node["task_id"] for node in heldout_nodes)


@pytest.fixture(scope="module")
def policy_gradient_rows(tmp_path_factory):
    """Return the training metrics of a run without skills, on tasks that random exploration can solve."""
    run_dir = tmp_path_factory.mktemp("policy_gradient")
    run_training(
        run_dir,
        *("tasks.family=tests.locks.EasyLocks", "skills.enabled=false", "warm_start.trees=200", "warm_start.steps=80"),
        *("cycles=40", "commit_every=40", "rollout.refills=1", "proposer=uniform", "update.lr=3e-4"),
    )
    return read_metric_rows(run_dir)[1:]


def test_policy_gradient_alone_learns_easy_tasks(policy_gradient_rows):
    success_rates = [row["train/success"] for row in policy_gradient_rows]
    assert fmean(success_rates[:3]) < 0.5
    assert fmean(success_rates[-3:]) > 0.85


def test_dynamic_sampling_refills_groups_at_most_rollout_refills_times(policy_gradient_rows):
    assert TREES_PER_CYCLE < max(row["train/trees"] for row in policy_gradient_rows) <= 2 * TREES_PER_CYCLE


def test_consecutive_outages_count_as_unknown_and_stop_the_run(warm_overrides, tmp_path):
    overrides = "tasks.family=tests.locks.BrokenLocks", "limits.steps=9", "rollout.trees=2"
    with pytest.raises(Outage, match=r"3 cycles in a row had no known tree.*last error was task: ConnectionResetError"):
        run_training(tmp_path, *warm_overrides, *overrides)
    row = read_metric_rows(tmp_path)[1]
    assert row["train/trees"] == row["train/unknown/task"]
    assert "train/success" not in row


def test_run_stops_after_max_idle_cycles_without_signal(warm_overrides, tmp_path, capsys):
    run_training(tmp_path, *warm_overrides, "limits.steps=1", "skills.enabled=false", "rollout.max_idle=2")
    assert [row["update/skipped"] for row in read_metric_rows(tmp_path)[1:]] == ["no signal"] * 2
    assert "2 cycles in a row without signal" in capsys.readouterr().out


@pytest.fixture(scope="module")
def asynchronous_run(warm_model_overrides, tmp_path_factory):
    """Return the directory of a run whose rollouts overlap its updates, and that was resumed once."""
    run_dir = tmp_path_factory.mktemp("asynchronous")
    overrides = *warm_model_overrides, "rollout.staleness=2", "commit_every=20", "eval_every=20"
    for cycle_count in (20, 50):
        run_training(run_dir, *overrides, f"cycles={cycle_count}")
    return run_dir


def test_asynchronous_rollouts_stay_within_the_staleness_bound(asynchronous_run):
    assert max(row["train/staleness"] for row in read_metric_rows(asynchronous_run)[1:]) in (1, 2)


def test_asynchronous_run_learns(asynchronous_run):
    rows = read_metric_rows(asynchronous_run)
    assert rows[0]["zero_skill/success"] == 0 < rows[-1]["zero_skill/success"]


def test_asynchronous_run_records_contrasts_in_launch_order(asynchronous_run):
    library = open_library(str(asynchronous_run))
    contrasts = library.load_contrasts([decision.card for decision in library.load_decisions()])
    launch_cycles = [contrast.launch_cycle for contrast in contrasts]
    assert launch_cycles
    assert launch_cycles == sorted(launch_cycles)


def test_llm_proposer_falls_back_to_bayes_for_a_small_model(warm_overrides, tmp_path, capsys):
    run_training(tmp_path, *warm_overrides, "recipe=paper", "cycles=0")
    assert "the `bayes` Proposer selects the tasks, by the paper score" in capsys.readouterr().out


@pytest.fixture(scope="module")
def paper_runs(warm_overrides, tmp_path_factory):
    """Return a directory with an `uninterrupted` and a `resumed` run of `recipe=paper`."""
    directory = tmp_path_factory.mktemp("paper")
    overrides = *warm_overrides, "recipe=paper", "proposer.least_weights=0", "rollout.trees=5"
    run_training(directory / "uninterrupted", *overrides, "cycles=7")
    for cycle_count in (3, 7):
        run_training(directory / "resumed", *overrides, f"cycles={cycle_count}")
    return directory


def test_paper_recipe_resumes_exactly(paper_runs):
    expected = read_run_contents(paper_runs / "uninterrupted")
    assert "helps" in [decision.reason for decision in expected["decisions"]]
    assert read_run_contents(paper_runs / "resumed") == expected


def test_paper_recipe_hides_the_candidate_from_three_of_five_trees(paper_runs):
    contrasts = read_run_contents(paper_runs / "uninterrupted")["evidence"]
    assert {(contrast.hidden_tree_count, contrast.shown_tree_count) for contrast in contrasts} == {(3, 2)}


def test_paper_recipe_trains_the_proposer_adapter(paper_runs):
    adapter = torch.load(RunDirectory(paper_runs / "resumed").get_checkpoint_path(7) / "proposer.pt")["adapter"]
    assert any(weight.any() for name, weight in adapter.items() if "lora_B" in name)


@pytest.fixture(scope="module", params=["seed_run", "seed_file"])
def seeded_run(request, trained_run, warm_model_overrides, tmp_path_factory):
    """Return the directory and the output of a run that starts with the skills of `trained_run`, and resumes once."""
    directory = tmp_path_factory.mktemp(request.param)
    seed_file = directory / "seeds.json"
    seed_file.write_text(run_cli("skills", "list", "--db", trained_run, "--json"))
    source = trained_run if request.param == "seed_run" else seed_file
    overrides = *warm_model_overrides, f"skills.{request.param}={source}", "skills.writer.kind=none"
    with contextlib.redirect_stdout(io.StringIO()) as output:
        for cycle_count in (1, 2):
            run_training(directory / "run", *overrides, f"cycles={cycle_count}")
    return directory / "run", output.getvalue()


def test_seed_skills_go_on_trial_once_at_cycle_0(seeded_run):
    run_dir, _ = seeded_run
    decisions = [decision for decision in open_library(str(run_dir)).load_decisions() if decision.reason == "seeded"]
    assert [(decision.state, decision.cycle) for decision in decisions] == [("trial", 0)] * 3


def test_seed_skills_help_from_the_first_cycle(seeded_run):
    run_dir, _ = seeded_run
    assert read_metric_rows(run_dir)[1]["train/success/shown"] > 0.8


def test_run_warns_if_it_is_too_short_to_test_its_seed_skills(seeded_run):
    _, output = seeded_run
    assert "too short for its library" in output


def test_malformed_cards_of_the_base_model_are_refused_and_counted(warm_overrides, tmp_path):
    run_training(tmp_path, *warm_overrides, "skills.writer.kind=base", "skills.writer.reply_tokens=20", "cycles=1")
    row = read_metric_rows(tmp_path)[1]
    assert (row["skills/refused/malformed"], row["skills/trial"]) == (4, 0)


def test_mixture_is_trained_and_scored_by_family(tmp_path):
    overrides = "warm_start.trees=8", "warm_start.steps=2", "cycles=2", "tasks.heldout=4"
    run_training(tmp_path, *overrides, "tasks.mix=[{family:safes,heldout:4}]")
    assert {"zero_skill/success/locks", "zero_skill/success/safes"} <= read_metric_rows(tmp_path)[2].keys()
    training_nodes = pq.read_table(RunDirectory(tmp_path).get_trees_path("train", 1))
    assert set(training_nodes["family"].to_pylist()) == {"locks", "safes"}


def test_run_is_rejected_if_no_prompt_fits_the_context(warm_overrides, tmp_path):
    with pytest.raises(UsageError, match=r"no prompt fits the context: the shortest has \d+ tokens.* allows 3"):
        run_training(tmp_path, *warm_overrides, "limits.context_tokens=3")
