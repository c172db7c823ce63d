"""Sends signals to a two-rank run under torchrun."""

import contextlib
import os
import signal
import subprocess
import time

import psutil
import pytest

from orchestrator.storage.run_directory import RunDirectory
from tests.support import QUICK_RUN_OVERRIDES, ROOT, TORCHRUN_COMMAND, get_test_tokenizer, make_reference_model

FORWARD_TIME_LIMIT = "--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1,SIGUSR2"
TIMEOUT_SECONDS = 300


@contextlib.contextmanager
def train_on_two_ranks(directory, *launcher_flags):
    """Yield torchrun and its ranks once a cycle has ended without a commit. On exit, wait until all have ended."""
    make_reference_model().save_pretrained(directory / "model")
    get_test_tokenizer().save_pretrained(directory / "model")
    (directory / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {directory}/scontrol.log\n')
    (directory / "scontrol").chmod(0o700)
    environment = os.environ | {"PATH": f"{directory}:{os.environ['PATH']}", "SLURM_JOB_ID": "17"}
    environment.pop("GLOO_SOCKET_IFNAME", None)
    overrides = (
        *QUICK_RUN_OVERRIDES,
        *(f"run_dir={directory}/run", f"model.name={directory}/model", "warm_start.trees=0", "wandb.mode=disabled"),
        *("tasks=safes", "tasks.heldout=2", "limits.steps=1", "limits.reply_tokens=8", "update.parallel=fsdp"),
        *("cycles=9999", "commit_every=9999", "eval_every=9999", "rollout.max_idle=9999"),
    )
    command = [*TORCHRUN_COMMAND, *launcher_flags, "-m", "orchestrator", "train", *overrides]
    log_path = directory / "torchrun.log"
    with log_path.open("w") as output:
        torchrun = psutil.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=subprocess.STDOUT)
    ranks = []
    try:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while len(RunDirectory(directory / "run").read_metrics()) < 2:
            assert torchrun.poll() is None and time.monotonic() < deadline, log_path.read_text()
            time.sleep(0.1)
        ranks = torchrun.children()
        yield torchrun, ranks
        while any(map(is_running, [torchrun, *ranks])):
            assert time.monotonic() < deadline, log_path.read_text()
            time.sleep(0.1)
    finally:
        for process in filter(is_running, [*ranks, torchrun]):
            process.kill()
        torchrun.wait()


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_last_cycle_committed(directory):
    run_directory = RunDirectory(directory / "run")
    output = (directory / "torchrun.log").read_text()
    last_cycle = run_directory.read_metrics()[-1]["cycle"]
    assert run_directory.last_checkpoint_cycle == last_cycle > 0, output
    assert f"with cycle {last_cycle} committed" in output, output


@pytest.mark.slow
def test_sigterm_to_torchrun_commits_the_cycle(tmp_path):
    with train_on_two_ranks(tmp_path) as (torchrun, _):
        torchrun.terminate()
    assert_last_cycle_committed(tmp_path)
    assert not (tmp_path / "scontrol.log").exists()


@pytest.mark.slow
def test_forwarded_time_limit_signal_commits_and_requeues_once(tmp_path):
    with train_on_two_ranks(tmp_path, FORWARD_TIME_LIMIT) as (torchrun, _):
        torchrun.send_signal(signal.SIGUSR1)
    assert_last_cycle_committed(tmp_path)
    assert (tmp_path / "scontrol.log").read_text() == "requeue 17\n"


@pytest.mark.slow
def test_ranks_commit_and_exit_when_a_signal_kills_torchrun(tmp_path):
    with train_on_two_ranks(tmp_path) as (torchrun, _):
        torchrun.send_signal(signal.SIGUSR1)
    assert_last_cycle_committed(tmp_path)


@pytest.mark.slow
def test_ranks_on_one_host_listen_on_the_loopback_interface_only(tmp_path):
    with train_on_two_ranks(tmp_path) as (torchrun, ranks):
        connections = [connection for rank in ranks for connection in rank.net_connections("inet")]
        torchrun.terminate()
    addresses = {connection.laddr.ip for connection in connections if connection.status == psutil.CONN_LISTEN}
    assert addresses == {"127.0.0.1"}
