"""The host's side of the CPython sandbox, which has one confined process per node. Its messages are untrusted.

Each process is forked from a zygote. Under Landlock, a node whose first cell imports a package is forked from a second
zygote, which starts on first use and has the packages loaded. Without Landlock a process cannot open files, so there is
one zygote, which has loaded every module that a cell can import.
"""

import asyncio
import contextlib
import itertools
import json
import os
import re
import resource
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter

from orchestrator.config import Limits
from orchestrator.errors import Outage
from orchestrator.runtime.timeout import PausableTimeout
from orchestrator.sandbox.packages import DEFAULT_PACKAGES, is_installed, locate_packages
from orchestrator.sandbox.protocol import CallResult, CellResult, Repl, ReplCrashError, ReplEvent
from orchestrator.sandbox.syscalls import compile_filter
from orchestrator.sandbox.timing import read_queued_seconds
from orchestrator.sandbox.worker import MAX_MESSAGE_BYTES
from orchestrator.types import JsonValue

_EVENT_ADAPTER: TypeAdapter[ReplEvent] = TypeAdapter(Annotated[ReplEvent, Field(discriminator="kind")])
_START_TIMEOUT_SECONDS = 120
_IMPORT_TIMEOUT_SECONDS = 60
"""The total time that a node may spend on importing packages, in addition to its cells' time limits."""
_BOOTSTRAP_CODE = (
    "import sys; sys.path.append({root!r}); from orchestrator.sandbox.zygote import main; sys.path.pop(); main{args}"
)


@dataclass(frozen=True)
class _Zygote:
    process: subprocess.Popen[bytes]
    control_socket: socket.socket

    def is_alive(self) -> bool:
        return self.process.poll() is None

    def close(self) -> None:
        self.control_socket.close()
        self.process.kill()
        self.process.wait()


class ProcessSandbox:
    """Confines CPython with seccomp and resource limits, and with Landlock if `landlock` is true."""

    def __init__(self, limits: Limits, landlock: bool, extra_packages: Sequence[str] = ()) -> None:
        self.name = "landlock" if landlock else "seccomp"
        self.packages = _list_packages(landlock, extra_packages)
        self._use_landlock = landlock
        self._limits = limits
        self._memory_bytes = limits.cell_memory_mb << 20
        self._seccomp_filter = compile_filter(may_open_files=landlock)
        self._repl_ids = itertools.count()
        self._zygotes: dict[bool, _Zygote] = {}
        """The key is whether the zygote has the packages loaded."""
        self._zygote_lock = threading.Lock()
        self._package_bytes: int | None = None
        _raise_open_file_limit()
        self._get_zygote(with_packages=not landlock)

        module_names = {name.partition(".")[0] for name in locate_packages(self.packages).modules}
        self._package_import_pattern = re.compile(
            rf"\b(?:import|from)\b[\w., \t]{{0,200}}?\b(?:{'|'.join(map(re.escape, module_names))})\b"
        )
        self._imports_on_demand = landlock and bool(module_names)

    @property
    def zygote_process(self) -> subprocess.Popen[bytes]:
        """The parent process of the nodes whose first cell imports no package."""
        return self._zygotes[not self._use_landlock].process

    def imports_package(self, code: str) -> bool:
        """Return whether `code` appears to import a package that a process may not have loaded."""
        return self._imports_on_demand and "import" in code and self._package_import_pattern.search(code) is not None

    async def open_repl(self, tools: Sequence[str], context: JsonValue, seed: int, first_cell: str = "") -> Repl:
        with_packages = not self._use_landlock or self.imports_package(first_cell)
        return await self._fork_repl({"tools": list(tools), "context": context, "seed": seed}, with_packages)

    async def get_memory_limit_with_packages(self) -> int:
        """Return `limits.cell_memory_mb` in bytes, plus the address space that the packages occupy."""
        if self._package_bytes is None:
            with contextlib.closing(await self._fork_repl({}, with_packages=True)) as repl:
                self._package_bytes = repl.package_bytes
        return self._memory_bytes + self._package_bytes

    def close(self) -> None:
        for zygote in self._zygotes.values():
            zygote.close()

    def _get_zygote(self, with_packages: bool) -> _Zygote:
        """Return a live zygote, which is started on first use and again after it has exited."""
        with self._zygote_lock:
            zygote = self._zygotes.get(with_packages)
            if zygote is not None:
                if zygote.is_alive():
                    return zygote
                zygote.close()
            self._zygotes[with_packages] = self._start_zygote(with_packages)
            return self._zygotes[with_packages]

    def _start_zygote(self, with_packages: bool) -> _Zygote:
        control_socket, zygote_socket = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        control_socket.settimeout(_START_TIMEOUT_SECONDS)
        main_args = (zygote_socket.fileno(), self._use_landlock, self._memory_bytes, self._limits.output_chars)
        bootstrap_code = _BOOTSTRAP_CODE.format(root=str(Path(__file__).parents[2]), args=main_args)
        environment = {
            "PYTHONHASHSEED": "0",  # The iteration order of sets must be reproducible.
            "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),  # Some clusters' Python needs it to start.
        }
        with zygote_socket:
            process = subprocess.Popen(
                [sys.executable, "-SsPB", "-X", "utf8", "-c", bootstrap_code],
                env=environment,
                cwd="/",
                pass_fds=[zygote_socket.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            package_files = locate_packages(self.packages)  # This overlaps with the interpreter's startup.
            time_zone_files = locate_packages(("tzdata",))
            settings = {
                "modules": package_files.modules | time_zone_files.modules,
                "data_paths": package_files.data_paths,
                "packages": self.packages,
                "preload": self.packages if with_packages else (),
            }
            control_socket.send(self._seccomp_filter)
            control_socket.send(json.dumps(settings).encode())
        return _Zygote(process, control_socket)

    async def _fork_repl(self, setup_fields: dict[str, JsonValue], with_packages: bool) -> _ProcessRepl:
        try:
            # The REPL keeps this reference, because another node may replace the zygote during an `await`.
            zygote = self._get_zygote(with_packages)
            repl_id = str(next(self._repl_ids)).encode()
            host_socket, worker_socket = socket.socketpair()
            with worker_socket:
                socket.send_fds(zygote.control_socket, [repl_id], [worker_socket.fileno()])
            reader, writer = await asyncio.open_unix_connection(sock=host_socket, limit=MAX_MESSAGE_BYTES)
        except OSError as error:
            raise Outage("sandbox", f"cannot start a REPL: {error}") from error

        repl = _ProcessRepl(
            sandbox=self, zygote=zygote, repl_id=repl_id, reader=reader, writer=writer, setup_fields=setup_fields
        )
        try:
            async with PausableTimeout(_START_TIMEOUT_SECONDS).count_down():
                await repl.wait_until_ready()
        except BaseException as error:
            repl.close()
            if isinstance(error, ReplCrashError | TimeoutError):
                raise Outage("sandbox", f"a process under {self.name} did not start") from error
            raise
        return repl


class _ProcessRepl:
    """The connection to one `worker.Worker`. Each message is one line of JSON."""

    def __init__(
        self,
        sandbox: ProcessSandbox,
        zygote: _Zygote,
        repl_id: bytes,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        setup_fields: dict[str, JsonValue],
    ) -> None:
        self._sandbox = sandbox
        self._zygote = zygote
        self._repl_id = repl_id
        self._reader = reader
        self._writer = writer
        self._unsent_setup_fields = setup_fields
        """They are added to the first request, which saves a round trip."""
        self._import_timeout = PausableTimeout(_IMPORT_TIMEOUT_SECONDS)
        self._pid = 0
        self.package_bytes = 0
        """The address space of the packages that the zygote had loaded, which the memory limit already includes."""

    async def wait_until_ready(self) -> None:
        """Read the worker's first message, which is trusted because no cell has run yet."""
        event = await self.receive_event()
        assert isinstance(event, CellResult)
        self._pid = event.value["pid"]
        self.package_bytes = event.value["package_bytes"]

    async def import_packages(self, code: str) -> None:
        if not self._sandbox.imports_package(code):
            return
        if not self.package_bytes:
            self._set_memory_limit(await self._sandbox.get_memory_limit_with_packages())
        try:
            async with self._import_timeout.count_down():
                event = await self._send_request({"imports_of": code})
        except TimeoutError:
            raise ReplCrashError(f"importing packages took over {_IMPORT_TIMEOUT_SECONDS} seconds") from None
        if not isinstance(event, CellResult):
            raise ReplCrashError("the cell sent a malformed message")

    async def run_cell(self, code: str) -> ReplEvent:
        return await self._send_request({"code": code})

    async def send_tool_result(self, result: CallResult) -> ReplEvent:
        return await self._send_request(_serialize_result(result))

    async def send_subagent_results(self, results: Mapping[int, CallResult]) -> ReplEvent:
        pairs = [(launch_id, _serialize_result(result)) for launch_id, result in results.items()]
        return await self._send_request({"results": pairs})

    async def receive_event(self) -> ReplEvent:
        try:
            await self._writer.drain()  # Otherwise a cell that sends without reading would fill the host's memory.
            return _EVENT_ADAPTER.validate_json(await self._reader.readuntil())
        except (ValueError, asyncio.LimitOverrunError) as error:
            raise ReplCrashError("the cell sent a malformed message") from error
        except (asyncio.IncompleteReadError, ConnectionError) as error:
            if not self._zygote.is_alive():
                raise Outage("sandbox", "the zygote, which is the parent process of the REPLs, exited") from error
            raise ReplCrashError("the cell ended its own process") from error

    def get_queued_seconds(self) -> float:
        return read_queued_seconds(self._pid)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # If the zygote has exited, the kernel has killed its children.
            self._zygote.control_socket.send(self._repl_id)
        self._writer.transport.abort()

    async def _send_request(self, request: dict[str, JsonValue]) -> ReplEvent:
        request = request | self._unsent_setup_fields
        self._unsent_setup_fields = {}
        self._writer.write(json.dumps(request).encode() + b"\n")
        return await self.receive_event()

    def _set_memory_limit(self, memory_bytes: int) -> None:
        # A live zygote does not reap the process until this REPL is closed, so its pid cannot have been reused.
        if not self._zygote.is_alive():
            return
        with contextlib.suppress(ProcessLookupError):
            _, hard_limit = resource.prlimit(self._pid, resource.RLIMIT_AS)
            if hard_limit != resource.RLIM_INFINITY:
                memory_bytes = min(memory_bytes, hard_limit)
            resource.prlimit(self._pid, resource.RLIMIT_AS, (memory_bytes, hard_limit))


def _list_packages(use_landlock: bool, extra_packages: Sequence[str]) -> tuple[str, ...]:
    """Return the import names of the installed default packages and of `extra_packages`, without duplicates."""
    default_packages = list(DEFAULT_PACKAGES) if use_landlock else []
    if is_installed("_sqlite3"):
        default_packages.append("sqlite3")
    return tuple(dict.fromkeys([*filter(is_installed, default_packages), *extra_packages]))


def _raise_open_file_limit() -> None:
    """Raise the host's soft limit to its hard limit, because each live node takes a file descriptor."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _serialize_result(result: CallResult) -> dict[str, JsonValue]:
    return {"value": result.value, "error": result.error}
