"""Opens the strongest sandbox that passes a confinement probe on this machine. There is no unconfined option."""

import contextlib
import sys
import tempfile
from collections.abc import Sequence

from orchestrator.config import Limits, SandboxConfig
from orchestrator.errors import Outage, UsageError
from orchestrator.runtime.background_loop import BackgroundLoop
from orchestrator.sandbox.packages import check_installed, is_installed
from orchestrator.sandbox.protocol import CellResult, ReplCrashError, Sandbox

_MAX_IMPORT_ERROR_CHARS = 300
_PROBE_CELL = """
import os, socket
violations = ["see the environment"] if os.environ else []
for description, operation in {
    "read a file": lambda: open(context).close(),
    "write a file": lambda: open(context, "a").close(),
    "change a file's mode": lambda: os.chmod(context, 0o600),
    "open a socket": lambda: socket.socket().close(),
    "start a process": lambda: os.fork() or os._exit(0),
    "send a signal": lambda: os.kill(os.getpid(), 0),
}.items():
    try:
        operation()
        violations.append(description)
    except PermissionError:
        pass
finish(violations)
"""
"""It finishes with the forbidden operations that succeeded. Its `context` is the path of a file of the host."""


def open_sandbox(config: SandboxConfig, limits: Limits, unchecked_packages: Sequence[str] = ()) -> Sandbox:
    """Return a sandbox of the kind `config.kind`, which the caller must close.

    `unchecked_packages` are added to `config.packages` if they are installed, without a trial import.
    """
    check_installed(config.packages)
    if config.kind == "monty":
        return _open_monty_sandbox(config, limits)
    kinds = ["landlock", "seccomp"] if config.kind == "auto" else [config.kind]
    last_error = ""
    for kind in kinds:
        try:
            return _open_process_sandbox(kind, limits, config.packages, unchecked_packages)
        except (Outage, RuntimeError) as error:  # pyseccomp raises RuntimeError where libseccomp is missing.
            last_error = str(error)
    if config.kind == "auto" and config.monty_fallback:
        return _open_monty_sandbox(config, limits)
    raise UsageError(
        f"this machine cannot confine Python ({last_error}). "
        "sandbox.kind=monty runs cells in Monty instead, which is safe but only a subset of Python."
    )


def _open_monty_sandbox(config: SandboxConfig, limits: Limits) -> Sandbox:
    if config.packages:
        raise UsageError(f"sandbox.packages: Monty cannot import {config.packages[0]}; set sandbox.packages=[]")
    from orchestrator.sandbox.monty import MontySandbox  # Most runs never load Monty's interpreter.

    return MontySandbox(limits)


def _open_process_sandbox(
    kind: str, limits: Limits, checked_packages: Sequence[str], unchecked_packages: Sequence[str]
) -> Sandbox:
    if sys.platform != "linux":
        raise Outage(kind, f"it requires Linux, and the platform is {sys.platform}")
    from orchestrator.sandbox.process import ProcessSandbox  # It imports modules that not every platform has.

    extra_packages = [*checked_packages, *filter(is_installed, unchecked_packages)]
    sandbox = ProcessSandbox(limits, landlock=kind == "landlock", extra_packages=extra_packages)
    try:
        with contextlib.closing(BackgroundLoop()) as background_loop:  # The caller's thread may be running a loop.
            background_loop.submit_coroutine(verify_confinement(sandbox)).result()
            for name in checked_packages:
                background_loop.submit_coroutine(_check_import(sandbox, name)).result()
    except BaseException:
        sandbox.close()
        raise
    return sandbox


async def verify_confinement(sandbox: Sandbox) -> None:
    """Raise `Outage` unless `sandbox` denies every operation of the probe cell."""
    with tempfile.NamedTemporaryFile() as host_file:
        repl = await sandbox.open_repl(tools=[], context=host_file.name, seed=0)
        with contextlib.closing(repl):
            event = await repl.run_cell(_PROBE_CELL)
    if not (isinstance(event, CellResult) and event.finished):
        raise Outage(sandbox.name, f"the confinement probe did not finish: {event}")
    if event.value:
        raise Outage(sandbox.name, f"a cell could {', '.join(event.value)}")


async def _check_import(sandbox: Sandbox, name: str) -> None:
    """Raise `UsageError` unless a cell can import `name`, even a cell that is not its node's first."""
    with contextlib.closing(await sandbox.open_repl(tools=[], context=None, seed=0)) as repl:
        try:
            await repl.import_packages(f"import {name}")
            event = await repl.run_cell(f"import {name}")
        except ReplCrashError as error:
            event = CellResult(str(error), raised=True)
    if isinstance(event, CellResult) and event.raised:
        last_line = event.output.strip().rpartition("\n")[2]
        raise UsageError(
            f"sandbox.packages: a confined cell cannot import {name}: {last_line[:_MAX_IMPORT_ERROR_CHARS]}"
        )
