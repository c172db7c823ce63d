"""The interface of a sandbox, and the messages between a REPL and the host.

A REPL and the host take strict turns, so a cell never observes a race. The fields of the events are also the JSON keys
that `worker.py` writes, so a field can be renamed only in both modules at once.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from orchestrator.types import JsonValue


@dataclass(frozen=True)
class CellResult:
    """The cell has ended."""

    output: str
    raised: bool = False
    finished: bool = False
    """Whether the cell called `finish(value)`, which also ends the node."""
    value: JsonValue = None
    kind: Literal["done"] = "done"


@dataclass(frozen=True)
class ToolCall:
    """The cell called a tool, and is blocked until `Repl.send_tool_result`."""

    name: str
    args: list[JsonValue]
    kwargs: dict[str, JsonValue]
    kind: Literal["call"] = "call"


@dataclass(frozen=True)
class SubagentLaunch:
    """The arguments of one call of `launch_subagent`."""

    id: int
    goal: JsonValue
    context: JsonValue
    inherit: bool = False


@dataclass(frozen=True)
class SubagentWait:
    """The cell awaits a subagent, and is blocked until `Repl.send_subagent_results`."""

    launched: list[SubagentLaunch]
    """The launches since the previous wait."""
    cancelled: list[int]
    """The ids of the launches that the cell has cancelled since the previous wait."""
    kind: Literal["wait"] = "wait"


type ReplEvent = CellResult | ToolCall | SubagentWait


@dataclass(frozen=True)
class CallResult:
    """The outcome of a tool call or a subagent: a value to return in the cell, or an error message to raise in it."""

    value: JsonValue = None
    error: str | None = None


class ReplCrashError(Exception):
    """A cell broke its REPL. This counts as the policy's fault: it reads the message and loses the REPL's variables."""


class Repl(Protocol):
    """One node's persistent interpreter. A method that runs or resumes a cell may raise `ReplCrashError`."""

    async def import_packages(self, code: str) -> None:
        """Load the packages that `code` imports, so that their time and memory do not count against the cell."""

    async def run_cell(self, code: str) -> ReplEvent:
        """Start a cell, and return its first event."""

    async def send_tool_result(self, result: CallResult) -> ReplEvent:
        """Resume the cell after a `ToolCall`, and return its next event."""

    async def send_subagent_results(self, results: Mapping[int, CallResult]) -> ReplEvent:
        """Resume the cell after a `SubagentWait` with `results` by launch id, and return its next event."""

    async def receive_event(self) -> ReplEvent:
        """Continue to wait for the cell's next event, after the call that was waiting for it has been cancelled."""

    def get_queued_seconds(self) -> float:
        """Return how long the interpreter has waited on the kernel's run queue, or 0 if that is unknown."""

    def close(self) -> None: ...


class Sandbox(Protocol):
    """A factory of confined REPLs."""

    name: str
    packages: tuple[str, ...]
    """The import names of the packages that a cell can import."""

    async def open_repl(self, tools: Sequence[str], context: JsonValue, seed: int, first_cell: str = "") -> Repl:
        """Start a REPL that defines the functions `tools` and the variable `context`, or raise `Outage`.

        `first_cell` is not run. If it imports a package, the REPL may start with the packages loaded.
        """

    def close(self) -> None: ...
