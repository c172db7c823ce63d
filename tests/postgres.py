"""Runs a private PostgreSQL server on a Unix socket in a temporary directory."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_DATABASE_USER = "me"
_UNPRIVILEGED_USER = "nobody"
"""The server's account if the tests run as root, which PostgreSQL refuses."""


def find_postgres_bin_directory() -> Path | None:
    pg_ctl = shutil.which("pg_ctl") or max(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), default=None)
    return Path(pg_ctl).resolve().parent if pg_ctl else None


@dataclass(frozen=True)
class PostgresServer:
    directory: Path

    @property
    def data_directory(self) -> Path:
        return self.directory / "data"

    def initialize_cluster(self) -> None:
        self._run_program("initdb", "-D", self.data_directory, "-U", _DATABASE_USER, "-Atrust", "-EUTF8", "--no-sync")

    def create_database(self, name: str) -> str:
        """Create an empty database, and return its URL."""
        self._run_program("createdb", "-h", self.directory, "-U", _DATABASE_USER, name)
        return f"postgresql://{_DATABASE_USER}@/{name}?host={self.directory}"

    def start_server(self) -> None:
        options = f"-k {self.directory} -c listen_addresses=''"
        log_path = self.directory / "log"
        self._run_program("pg_ctl", "start", "-w", "-D", self.data_directory, "-l", log_path, "-o", options)

    def kill_server(self) -> None:
        """Stop the server without a clean shutdown, as a crash would."""
        self._run_program("pg_ctl", "stop", "-m", "immediate", "-D", self.data_directory)

    def _run_program(self, program: str, *arguments: object) -> None:
        user = _UNPRIVILEGED_USER if os.geteuid() == 0 else None
        command = [f"{find_postgres_bin_directory()}/{program}", *map(str, arguments)]
        subprocess.run(command, user=user, cwd=self.directory, check=True, capture_output=True)


@contextlib.contextmanager
def run_postgres_server() -> Iterator[PostgresServer]:
    with tempfile.TemporaryDirectory() as directory:
        if os.geteuid() == 0:
            shutil.chown(directory, _UNPRIVILEGED_USER)
        server = PostgresServer(Path(directory))
        server.initialize_cluster()
        server.start_server()
        try:
            yield server
        finally:
            server.kill_server()
