import json
import subprocess
import sys

import pytest

from orchestrator.errors import UsageError
from orchestrator.launcher.gpu_locks import lock_gpus
from tests.support import ROOT

DEVICES = list("01234567")
JOB_SCRIPT = """
import json, sys
from orchestrator.launcher.gpu_locks import list_visible_gpus, lock_gpus
with lock_gpus(list_visible_gpus(), int(sys.argv[1]), lambda: print("null", flush=True)) as environment:
    print(json.dumps(environment), flush=True)
    input()
"""
"""Prints `null` if it must wait, then its environment, and holds its GPUs until it reads a line."""


def start_job(temporary_directory, gpu_count=1):
    return subprocess.Popen(
        [sys.executable, "-c", JOB_SCRIPT, str(gpu_count)],
        env={"CUDA_VISIBLE_DEVICES": ",".join(DEVICES), "TMPDIR": str(temporary_directory)},
        cwd=ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )


def read_environment(job):
    return next(filter(None, map(json.loads, job.stdout)))


def test_twelve_jobs_on_eight_gpus_never_share_a_gpu_or_a_port(tmp_path):
    first_jobs = [start_job(tmp_path) for _ in range(8)]
    environments = [read_environment(job) for job in first_jobs]
    waiting_jobs = [start_job(tmp_path) for _ in range(4)]
    assert [json.loads(job.stdout.readline()) for job in waiting_jobs] == [None] * 4

    for job in first_jobs[:4]:
        job.kill()
    environments = environments[4:] + [read_environment(job) for job in waiting_jobs]
    assert sorted(environment["CUDA_VISIBLE_DEVICES"] for environment in environments) == DEVICES
    assert len({environment["VLLM_PORT"] for environment in environments}) == 8
    for job in first_jobs + waiting_jobs:
        job.communicate(b"\n")


def test_jobs_that_need_most_gpus_do_not_deadlock(tmp_path):
    jobs = [start_job(tmp_path, gpu_count=5) for _ in range(3)]
    for job in jobs:
        job.stdin.write(b"\n")
        job.stdin.close()
    assert [len(read_environment(job)["CUDA_VISIBLE_DEVICES"].split(",")) for job in jobs] == [5] * 3
    assert [job.wait() for job in jobs] == [0] * 3


def test_job_that_needs_more_gpus_than_are_visible_is_rejected():
    with pytest.raises(UsageError, match="needs 9 GPUs"), lock_gpus(DEVICES, 9, print):
        pass
