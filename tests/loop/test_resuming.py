import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import threading

import pyarrow.parquet as pq
import pytest
from peft import AutoPeftModelForCausalLM

from orchestrator.errors import UsageError
from orchestrator.storage.library_access import open_library
from orchestrator.storage.run_directory import RunDirectory
from skills import database
from skills.library import Library
from tests.crash_injection import read_run_contents, start_training_process
from tests.locks import build_overrides, run_training
from tests.support import read_metric_rows, run_cli, run_torchrun, wait_until

pytestmark = pytest.mark.xdist_group("loop")

ADD_SKILLS_SCRIPT = """
import sys
from orchestrator.storage.library_access import open_library
from skills import admin
from skills.cards import Card
for index in range(5):
    admin.add_skill(open_library(sys.argv[1]), Card(f"a{sys.argv[2]}-{index}", "never", "nothing", "", "*"), pin=True)
"""


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_resumed_run_equals_an_uninterrupted_run(warm_overrides, tmp_path, lora_rank):
    overrides = *warm_overrides, f"model.lora_rank={lora_rank}"
    run_training(tmp_path / "uninterrupted", *overrides, "cycles=6")
    for cycle_count in (0, 2, 4, 6, 6):
        run_training(tmp_path / "resumed", *overrides, f"cycles={cycle_count}")
    expected = read_run_contents(tmp_path / "uninterrupted")
    assert expected["optimizer"]
    assert "helps" in [decision.reason for decision in expected["decisions"]]
    assert read_run_contents(tmp_path / "resumed") == expected
    if lora_rank:
        model = AutoPeftModelForCausalLM.from_pretrained(RunDirectory(tmp_path / "resumed").get_checkpoint_path(6))
        assert any(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)


@pytest.mark.slow
def test_run_resumes_exactly_after_sigkill_at_any_point_of_a_commit(warm_overrides, tmp_path):
    overrides = *warm_overrides, "commit_every=2", "rollout.groups=4"
    run_training(tmp_path / "start", *overrides, "cycles=2")
    run_training(tmp_path / "uninterrupted", *overrides, "cycles=5")
    expected = read_run_contents(tmp_path / "uninterrupted")
    resumed_cycles = set()
    for point_index in itertools.count():
        run_dir = shutil.copytree(tmp_path / "start", tmp_path / str(point_index))
        process = start_training_process(
            build_overrides(run_dir, *overrides, "cycles=5"), tmp_path / "log", crash_point=(4, point_index)
        )
        process.join()
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
        run_directory = RunDirectory(run_dir)
        library = Library(database.open_engine(run_directory.default_library_url), run_directory.read_identity()["id"])
        resumed_cycles.add(library.resume_run("").cycle)
        run_training(run_dir, *overrides, "cycles=5")
        assert read_run_contents(run_dir) == expected, point_index
    assert point_index > 10
    assert resumed_cycles == {2, 4}


@pytest.fixture(scope="module")
def one_cycle_run(warm_overrides, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("one_cycle")
    run_training(run_dir, *warm_overrides, "cycles=1")
    return run_dir


def test_resume_rejects_a_changed_learning_rate(warm_overrides, one_cycle_run):
    expected = read_run_contents(one_cycle_run)
    with pytest.raises(UsageError, match=r"update\.lr: was 0\.0007, now 0\.5"):
        run_training(one_cycle_run, *warm_overrides, "update.lr=0.5")
    assert read_run_contents(one_cycle_run) == expected


def test_resume_rejects_changed_model_weights(warm_overrides, warm_model_path, trained_run, one_cycle_run, tmp_path):
    expected = read_run_contents(one_cycle_run)
    model_path = shutil.copytree(warm_model_path, tmp_path / "model")
    shutil.copy(RunDirectory(trained_run).get_checkpoint_path(60) / "model.safetensors", model_path)
    with pytest.raises(UsageError, match=r"model\.name: was a folder with SHA-256 \w+, now"):
        run_training(one_cycle_run, *warm_overrides, f"model.name={model_path}")
    assert read_run_contents(one_cycle_run) == expected


def test_resume_without_the_library_keeps_the_checkpoints(warm_overrides, one_cycle_run, tmp_path):
    run_dir = shutil.copytree(one_cycle_run, tmp_path / "run", ignore=shutil.ignore_patterns("library.sqlite*"))
    with pytest.raises(UsageError, match="no record"):
        run_training(run_dir, *warm_overrides, "cycles=2")
    assert RunDirectory(run_dir).last_checkpoint_cycle == 1


def test_manually_withdrawn_skill_is_no_longer_retrieved(warm_overrides, tmp_path):
    run_training(tmp_path, *warm_overrides, "cycles=2")
    run_cli("skills", "withdraw", "red-key", "--db", tmp_path)
    run_training(tmp_path, *warm_overrides, "cycles=8")
    later_paths = [RunDirectory(tmp_path).get_trees_path("train", cycle) for cycle in range(3, 9)]
    later_nodes = [node for path in later_paths for node in pq.read_table(path).to_pylist()]
    assert {name for node in later_nodes for name in node["skills"]} == {"blue-key", "green-key"}


@pytest.mark.slow
def test_fsdp_run_matches_one_rank_and_resumes_at_any_world_size(warm_overrides, tmp_path):
    reference_dir = tmp_path / "reference"
    sharded_dir = tmp_path / "sharded"
    run_training(reference_dir, *warm_overrides, "cycles=6")
    run_training(sharded_dir, *warm_overrides, "cycles=3")
    sharded_overrides = build_overrides(sharded_dir, *warm_overrides, "cycles=5", "update.parallel=fsdp")
    run_torchrun("-m", "orchestrator", "train", *sharded_overrides)
    assert len(list(RunDirectory(sharded_dir).get_checkpoint_path(5).glob("optimizer/*.safetensors"))) == 2
    run_training(sharded_dir, *warm_overrides, "cycles=6")

    expected_norms = [row["update/grad_norm"] for row in read_metric_rows(reference_dir)[1:]]
    sharded_norms = [row["update/grad_norm"] for row in read_metric_rows(sharded_dir)[1:]]
    assert all(expected_norms[2:])
    assert sharded_norms == pytest.approx(expected_norms, rel=1e-2)


def test_concurrent_admin_writes_survive_sigterm_and_resume(warm_overrides, tmp_path, database_url):
    run_directory = RunDirectory(tmp_path / "run")
    run_dir = run_directory.path
    overrides = *warm_overrides, f"library.url='{database_url}'", "commit_every=9999", "rollout.max_idle=9999"
    run_training(run_dir, *overrides, "cycles=1")
    admin_exit_codes = []

    def add_skills_and_terminate():
        wait_until(lambda: len(run_directory.read_metrics()) >= 3)
        admins = [subprocess.Popen([sys.executable, "-c", ADD_SKILLS_SCRIPT, run_dir, str(i)]) for i in range(8)]
        admin_exit_codes.extend(admin.wait() for admin in admins)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=add_skills_and_terminate, daemon=True).start()
    with pytest.raises(SystemExit, match="143"):
        run_training(run_dir, *overrides, "cycles=9999")
    last_cycle = run_directory.last_checkpoint_cycle
    assert admin_exit_codes == [0] * 8
    assert [row["cycle"] for row in read_metric_rows(run_dir)] == list(range(last_cycle + 1))

    run_training(run_dir, *overrides, f"cycles={last_cycle + 1}")
    assert sum(decision.held for decision in open_library(str(run_dir)).load_decisions()) == 8 * 5


def test_pruning_keeps_the_best_checkpoint_and_the_trees_of_evaluated_cycles(warm_overrides, tmp_path):
    def list_cycles(pattern):
        return sorted(int(path.stem.rpartition("-")[2]) for path in tmp_path.glob(pattern))

    run_training(tmp_path, *warm_overrides, "update.lr=1e-9", "cycles=7", "eval_every=3", "keep.trees=2")
    assert json.loads((tmp_path / "summary.json").read_text())["best"]["cycle"] == 0
    assert list_cycles("checkpoints/cycle-*") == [0, 6, 7]
    assert list_cycles("trees/train-*") == [3, 6, 7]
