"""Restarts one training run under injected faults, and counts every sign of damage, for the `faults` benchmark."""

import contextlib
import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from orchestrator.errors import UsageError
from orchestrator.storage.library_access import open_library
from orchestrator.storage.run_directory import RunDirectory
from skills.cards import Card
from skills.database import begin_transaction
from skills.errors import LibraryError
from skills.inbox import AdminRequest
from tests.crash_injection import read_run_contents, start_training_process

CYCLE_COUNT = 16
_RUN_TIMEOUT_SECONDS = 600
_RUN_POLL_SECONDS = 0.02
_EXIT_POLL_COUNT = 200
_EXIT_POLL_SECONDS = 0.05

type Injector = Callable[[psutil.Process], object]
"""Injects a fault, given the training process."""


@dataclass(frozen=True)
class Fault:
    inject: Injector
    delay_seconds: float = 0.0
    waits_for_cycle: bool = True
    """Whether the delay starts when the process logs its first cycle. Otherwise it starts with the process."""


@dataclass
class FaultTrial:
    """One run directory, in which training is started repeatedly."""

    run_dir: Path
    overrides: list[str]
    counts: Counter[str] = field(default_factory=Counter)
    """The counters are the columns of the benchmark's table."""
    _submitted_card_names: list[str] = field(default_factory=list, init=False)
    _last_committed_cycle: int = field(default=-1, init=False)

    @property
    def log_path(self) -> Path:
        return Path(tempfile.gettempdir(), f"r2orch-faults-{os.getpid()}.log")

    def start_process(self, log_path: Path, crash_point: tuple[int, int] | None = None) -> Any:
        return start_training_process([f"run_dir={self.run_dir}", *self.overrides], log_path, crash_point)

    def run_until_exit(self, fault: Fault | None = None, crash_point: tuple[int, int] | None = None) -> int:
        """Start or resume training, inject `fault`, check what the process left behind, and return its exit code."""
        self.log_path.write_text("")
        process = self.start_process(self.log_path, crash_point)
        descendants = self._monitor_process(process, fault)
        process.kill()
        process.join()
        self.counts["processes left"] += sum(not _wait_for_exit(descendant) for descendant in descendants)
        output = self.log_path.read_text()
        if "Traceback" in output:
            self.counts["tracebacks"] += 1
            print(output, file=sys.stderr)
        self.audit_library()
        return int(process.exitcode)

    def _monitor_process(self, process: Any, pending_fault: Fault | None) -> set[psutil.Process]:
        """Wait until `process` exits or times out, and inject the fault when it is due. Return the descendants seen."""
        descendants = set()
        injection_time = None
        deadline = time.monotonic() + _RUN_TIMEOUT_SECONDS
        while process.is_alive() and time.monotonic() < deadline:
            with contextlib.suppress(psutil.Error):
                descendants.update(psutil.Process(process.pid).children(recursive=True))
                if pending_fault and injection_time is None and self._has_delay_started(pending_fault):
                    injection_time = time.monotonic() + pending_fault.delay_seconds
                if pending_fault and injection_time is not None and time.monotonic() > injection_time:
                    pending_fault.inject(psutil.Process(process.pid))
                    pending_fault = None
                    self.counts["faults"] += 1
            time.sleep(_RUN_POLL_SECONDS)
        return descendants

    def _has_delay_started(self, fault: Fault) -> bool:
        if not fault.waits_for_cycle:
            return True
        # The startup lines, which end by naming the sandbox, also mention a cycle when the run resumes.
        _, _, output_after_startup = self.log_path.read_text().partition("confined")
        return "cycle " in output_after_startup

    def audit_library(self) -> None:
        """Count the commits that were lost since the last audit, and submit an admin request that must survive."""
        # The library may be unreachable, in the middle of a write, or not yet created.
        with contextlib.suppress(LibraryError, UsageError):
            library = open_library(str(self.run_dir))
            with begin_transaction(library.engine) as connection:
                query = f"SELECT coalesce(max(cycle), -1) FROM commits WHERE run_id = '{library.run_id}'"
                committed_cycle = connection.exec_driver_sql(query).scalar_one()
            self.counts["cycles lost"] += max(0, self._last_committed_cycle - committed_cycle)
            self._last_committed_cycle = committed_cycle
            with contextlib.suppress(OSError):  # The disk may be full.
                card = Card(f"by-hand-{len(self._submitted_card_names)}", "never", "nothing", "", "no such family")
                library.submit_request(AdminRequest([("add", card), ("withdraw", card)]))
                self._submitted_card_names.append(card.name)

    def finish_and_compare(self, expected_contents: dict[str, Any] | None) -> None:
        """Train to the end without a fault, compare the run with `expected_contents` if given, and delete it."""
        exit_code = self.run_until_exit()
        self.counts["runs"] += 1
        decisions_by_name = open_library(str(self.run_dir)).get_current_state()
        self.counts["admin changes lost"] += sum(
            name not in decisions_by_name or not decisions_by_name[name].held for name in self._submitted_card_names
        )
        logged_cycles = [row["cycle"] for row in RunDirectory(self.run_dir).read_metrics()]
        is_complete = logged_cycles == list(range(CYCLE_COUNT + 1))
        differing_parts = []
        if expected_contents and is_complete:
            contents = read_run_contents(self.run_dir)
            differing_parts = [part for part in contents if contents[part] != expected_contents[part]]
        if exit_code or not is_complete or differing_parts:
            self.counts["runs that differ"] += 1
            copy_path = shutil.copytree(self.run_dir, Path(tempfile.mkdtemp(prefix="r2orch-differs-"), "run"))
            print(f"{copy_path} ended with exit code {exit_code}, and differs in {differing_parts}", file=sys.stderr)
        shutil.rmtree(self.run_dir)


def _wait_for_exit(process: psutil.Process) -> bool:
    """Return whether `process` exits within ten seconds."""
    with contextlib.suppress(psutil.Error):
        for _ in range(_EXIT_POLL_COUNT):
            if not process.is_running() or process.status() == psutil.STATUS_ZOMBIE:
                return True
            time.sleep(_EXIT_POLL_SECONDS)
        return False
    return True
