"""Two SSHFS mounts of one directory simulate two hosts. Neither sees the other's file locks or memory maps."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest

from orchestrator.launcher.job import run_job
from orchestrator.overrides.composition import compose_config
from orchestrator.storage.run_directory import RunDirectory
from tests.crash_injection import read_run_contents
from tests.support import QUICK_RUN_OVERRIDES, run_cli

SFTP_SERVER = "/usr/lib/openssh/sftp-server"

pytestmark = pytest.mark.skipif(
    not (shutil.which("sshfs") and Path(SFTP_SERVER).exists()), reason="SSHFS is not installed"
)


@contextlib.contextmanager
def mount_sshfs(directory, mount_point):
    """Mount `directory` at `mount_point` over a socket pair, without SSH."""
    mount_point.mkdir()
    client_socket, server_socket = socket.socketpair()
    with client_socket, server_socket:
        server = subprocess.Popen([SFTP_SERVER], stdin=server_socket, stdout=server_socket)
        options = "passive,dir_cache=no,attr_timeout=0,entry_timeout=0"
        client = subprocess.Popen(
            ["sshfs", "-f", "-o", options, f":{directory}", mount_point], stdin=client_socket, stdout=client_socket
        )
    try:
        while not os.path.ismount(mount_point):
            if client.poll() is not None:
                pytest.skip("FUSE cannot mount here")
            time.sleep(0.02)
        yield mount_point
    finally:
        for process in (client, server):
            process.terminate()
            process.wait()


def run_training(run_dir, *extra_overrides):
    overrides = *QUICK_RUN_OVERRIDES, "tasks=safes", "tasks.heldout=4", "wandb.mode=disabled", f"run_dir={run_dir}"
    run_job(compose_config([*overrides, *extra_overrides]))


def test_run_on_a_network_disk_takes_admin_requests_and_resumes_on_a_second_host(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    with mount_sshfs(disk, tmp_path / "compute") as compute_host, mount_sshfs(disk, tmp_path / "login") as login_host:
        run_training(compute_host / "run")
        run_training(tmp_path / "local")
        assert read_run_contents(compute_host / "run") == read_run_contents(tmp_path / "local")

        library_bytes = (disk / "run/library.sqlite").read_bytes()
        run_cli("skills", "add", "manual", "--when", "red", "--do", "Dial cat.", "--pin", "--db", login_host / "run")
        run_cli("report", login_host / "run")
        assert (disk / "run/library.sqlite").read_bytes() == library_bytes

        run_training(login_host / "run", "cycles=2")
        skill = json.loads(run_cli("skills", "show", "manual", "--db", compute_host / "run", "--json"))
        assert (skill["state"], skill["pending"]) == ("active", False)
        assert RunDirectory(compute_host / "run").last_checkpoint_cycle == 2
