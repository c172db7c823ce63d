import json
import re
import shutil
import signal
import subprocess
from unittest.mock import patch

import psutil
import pytest

from orchestrator.errors import Outage
from orchestrator.overrides.composition import compose_config
from orchestrator.storage.run_directory import RunDirectory
from tests.reporting import offline
from tests.support import QUICK_RUN_OVERRIDES, R2ORCH_EXECUTABLE, run_cli, run_cli_subprocess, wait_until

SAFES_OVERRIDES = "tasks=safes", "tasks.heldout=4", *QUICK_RUN_OVERRIDES, "limits.steps=1", "limits.reply_tokens=24"
SECRET_OVERRIDE = "+workers.w={model:m,url:'http://me:hunter2@127.0.0.1:9/v1?api_key=hunter2'}"


def list_run_dirs(directory):
    return sorted(path.parent for path in directory.rglob("run.json"))


def list_logged_cycles(run_dir):
    return [row["cycle"] for row in offline.read_history(run_dir) if "skills/trial" in row]


def list_wandb_runs(directory):
    return [offline.read_records_of_kind(run_dir, "run")[0] for run_dir in list_run_dirs(directory)]


def run_sweep(directory, *extra_overrides):
    swept_overrides = "seed=0,1", "update.lr=1e-4,2e-4"
    return run_cli(
        "train", "-m", *SAFES_OVERRIDES, *swept_overrides, f"run_dir={directory}", SECRET_OVERRIDE, *extra_overrides
    )


@pytest.fixture(scope="module")
def finished_sweep(tmp_path_factory):
    """Return the directory and the output of a sweep over two seeds and two learning rates."""
    directory = tmp_path_factory.mktemp("sweep")
    return directory, run_sweep(directory)


@pytest.fixture
def restored_sweep(finished_sweep, tmp_path):
    """Yield the directory of `finished_sweep`, and restore its contents afterwards."""
    directory, _ = finished_sweep
    backup = shutil.copytree(directory, tmp_path / "backup", symlinks=True)
    yield directory
    shutil.rmtree(directory)
    shutil.move(backup, directory)


@pytest.mark.xdist_group("sweep")
class TestSweep:
    def test_each_job_has_a_run_and_a_library(self, finished_sweep):
        directory, _ = finished_sweep
        run_dirs = list_run_dirs(directory)
        assert [list_logged_cycles(run_dir) for run_dir in run_dirs] == [[0, 1]] * 4
        assert all((run_dir / "library.sqlite").exists() for run_dir in run_dirs)

    def test_jobs_are_distinct_wandb_runs_in_one_group(self, finished_sweep):
        directory, output = finished_sweep
        wandb_runs = list_wandb_runs(directory)
        assert output.count("wandb sync") == 4
        assert len({run.run_id for run in wandb_runs}) == 4
        (group,) = {run.run_group for run in wandb_runs}
        assert group

    def test_no_file_contains_a_credential(self, finished_sweep):
        directory, _ = finished_sweep
        assert not [path for path in directory.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]

    def test_same_command_skips_finished_jobs_and_resumes_the_others(self, restored_sweep):
        (list_run_dirs(restored_sweep)[0] / "summary.json").unlink()
        output = run_sweep(restored_sweep)
        assert (output.count("has finished already"), output.count("Resuming")) == (3, 1)

    def test_more_cycles_resume_every_job_in_the_same_wandb_group(self, restored_sweep):
        expected_group = list_wandb_runs(restored_sweep)[0].run_group
        run_sweep(restored_sweep, "cycles=2")
        assert [list_logged_cycles(run_dir) for run_dir in list_run_dirs(restored_sweep)] == [[0, 1, 2]] * 4
        assert {run.run_group for run in list_wandb_runs(restored_sweep)} == {expected_group}


def test_crashed_run_is_marked_as_failed_in_wandb(tmp_path):
    with patch("orchestrator.loop.collect_groups", side_effect=Outage("sampler", "gone")), pytest.raises(Outage):
        run_cli("train", *SAFES_OVERRIDES, f"run_dir={tmp_path}")
    assert [record.exit_code for record in offline.read_records_of_kind(tmp_path, "exit")] == [1]


def test_wandb_failure_does_not_stop_training(tmp_path, caplog):
    run_cli("train", *SAFES_OVERRIDES, "wandb.project=no/such:name", f"run_dir={tmp_path}")
    assert RunDirectory(tmp_path).last_checkpoint_cycle == 1
    assert "wandb failed" in caplog.text


def test_config_dir_composes_with_the_built_in_configs(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/custom.yaml").write_text(
        "# @package _global_\ndefaults:\n  - override /tasks: safes\ncycles: 7"
    )
    config = compose_config(["--config-dir", str(tmp_path), "experiment=custom"])
    assert (config.tasks.family, config.cycles) == ("safes", 7)
    assert "\ncycles: 7" in run_cli("train", "experiment=custom", "--config-dir", tmp_path, "--cfg", "job")


@pytest.mark.slow
@pytest.mark.parametrize("devices", ["", "0"], ids=["no gpu", "one simulated gpu"])
def test_joblib_runs_jobs_in_parallel(tmp_path, monkeypatch, devices):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", devices)
    output = run_cli_subprocess("train", "launcher=joblib", *SAFES_OVERRIDES, "seed=0,1", cwd=tmp_path).stdout
    assert [list_logged_cycles(run_dir) for run_dir in list_run_dirs(tmp_path)] == [[0, 1]] * 2
    assert ("Waiting for a free GPU" in output) == bool(devices)


@pytest.mark.slow
def test_submitit_job_commits_and_requeues_on_the_time_limit_signal(tmp_path):
    def list_recorded_cycles():
        run_dirs = list_run_dirs(tmp_path)
        return [row["cycle"] for row in RunDirectory(run_dirs[0]).read_metrics()] if run_dirs else []

    def is_submitit_job(process):
        return "submitit.core._submit" in (process.as_dict(["cmdline"])["cmdline"] or ())

    overrides = "hydra/launcher=submitit_local", "hydra.launcher.timeout_min=100", "commit_every=999", "cycles=150"
    command = [R2ORCH_EXECUTABLE, "train", "-m", *SAFES_OVERRIDES, *overrides, "wandb.mode=disabled"]
    with subprocess.Popen(command, cwd=tmp_path) as sweep:
        wait_until(lambda: len(list_recorded_cycles()) > 2)
        (log_path,) = tmp_path.rglob("*_log.out")
        grandchildren = [process for child in psutil.Process(sweep.pid).children() for process in child.children()]
        (job,) = filter(is_submitit_job, grandchildren)
        job.send_signal(signal.SIGUSR2)
    committed_cycle = re.search(r"with cycle (\d+) committed", log_path.read_text())[1]
    assert sweep.returncode == 0
    assert f"after cycle {committed_cycle}." in log_path.read_text()
    assert list_recorded_cycles() == list(range(151))


@pytest.mark.extras
def test_optuna_maximises_the_zero_skill_success(tmp_path):
    sweeper_overrides = "hydra/sweeper=optuna", "hydra.sweeper.direction=maximize", "hydra.sweeper.n_trials=2"
    overrides = *SAFES_OVERRIDES, "update.lr=interval(1e-5,1e-3)", "wandb.mode=disabled"
    run_cli_subprocess("train", "-m", *sweeper_overrides, *overrides, cwd=tmp_path)
    summaries = [json.loads((run_dir / "summary.json").read_text()) for run_dir in list_run_dirs(tmp_path)]
    scores = [summary["zero_skill_success"]["last"] for summary in summaries]
    assert len(scores) == 2
    assert f"best_value: {max(scores)}" in next(tmp_path.rglob("optimization_results.yaml")).read_text()


def test_slurm_preset_requests_a_time_limit_signal_and_requeues():
    launcher_config = run_cli("train", "launcher=slurm", "--cfg", "hydra", "-p", "hydra.launcher")
    assert "SlurmLauncher" in launcher_config
    assert "max_num_timeout: 30" in launcher_config
    assert "signal_delay_s: 1200" in launcher_config
