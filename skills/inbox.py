"""Queues admin requests as files in a directory beside a run's SQLite file, until the run applies them.

Only the run's host therefore writes to the database, which keeps it intact on a network file system.
"""

import getpass
import json
import logging
import os
import socket
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from skills.cards import Card, State, deserialize_card, serialize_card

_logger = logging.getLogger(__name__)

type Change = tuple[str, Card]
"""A key of `ACTION_EFFECTS`, and the card that the action applies to."""


class ActionEffect(NamedTuple):
    state: State
    held: bool


ACTION_EFFECTS = {
    "add": ActionEffect(State.TRIAL, held=False),
    "edit": ActionEffect(State.TRIAL, held=False),
    "pin": ActionEffect(State.ACTIVE, held=True),
    "withdraw": ActionEffect(State.WITHDRAWN, held=True),
    "restore": ActionEffect(State.ACTIVE, held=False),
}


@dataclass(frozen=True)
class AdminRequest:
    """The changes of one admin command, which are applied atomically."""

    changes: Sequence[Change]
    note: str = ""
    actor: str = field(default_factory=lambda: f"{getpass.getuser()}@{socket.gethostname()}")
    time: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="microseconds"))
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


def serialize_request(request: AdminRequest) -> dict[str, Any]:
    return {
        "changes": [[action, serialize_card(card)] for action, card in request.changes],
        "note": request.note,
        "actor": request.actor,
        "time": request.time,
        "id": request.id,
    }


def deserialize_request(data: Mapping[str, Any]) -> AdminRequest:
    return AdminRequest(
        changes=[(action, deserialize_card(card)) for action, card in data["changes"]],
        note=data["note"],
        actor=data["actor"],
        time=data["time"],
        id=data["id"],
    )


@dataclass(frozen=True)
class Inbox:
    directory: Path

    def write_request(self, request: AdminRequest) -> None:
        """Write `request` atomically and durably."""
        self.directory.mkdir(parents=True, exist_ok=True)
        temporary_path = self.directory / f".{request.id}"
        with temporary_path.open("w", encoding="utf-8") as file:
            json.dump(serialize_request(request), file)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.rename(self._get_path(request))

    def read_requests(self) -> list[AdminRequest]:
        """Return the queued requests, oldest first. An invalid file is skipped with a warning."""
        requests = []
        for path in self.directory.glob("*.json"):
            try:
                requests.append(self._read_request(path))
            except FileNotFoundError:  # The run has just consumed it.
                continue
            except (OSError, ValueError, LookupError, TypeError) as error:
                _logger.warning("Skipping the invalid request %s: %s", path, error)
        return sorted(requests, key=lambda request: request.time)

    def remove_request(self, request: AdminRequest) -> None:
        self._get_path(request).unlink(missing_ok=True)

    def _read_request(self, path: Path) -> AdminRequest:
        request = deserialize_request(json.loads(path.read_bytes()))
        for action, card in request.changes:
            if action not in ACTION_EFFECTS:
                raise ValueError(f"unknown action {action!r}")
            if card.validation_error:
                raise ValueError(card.validation_error)
        if path != self._get_path(request):
            raise ValueError(f"the file name differs from the request id {request.id!r}")
        return request

    def _get_path(self, request: AdminRequest) -> Path:
        return self.directory / f"{request.id}.json"
