"""The `textworld` family: a directory of TextWorld or ALFWorld games, adapted to the `interactive` family."""

import hashlib
import importlib.util
import json
import re
from pathlib import Path
from typing import Any

from orchestrator.config import SourceConfig
from orchestrator.errors import UsageError
from orchestrator.runtime.files import list_visible_files
from orchestrator.tasks.columns import Row, Rows
from orchestrator.tasks.files import load_split
from orchestrator.tasks.interactive import Interactive
from orchestrator.types import Task

_TEXTWORLD_SUFFIX = ".z8"
_ALFWORLD_SUFFIX = ".tw-pddl"


class TextWorld(Interactive):
    name = "textworld"
    tool_guide = f'{Interactive.tool_guide} act("help") lists the commands that work now.'

    def __init__(self, config: SourceConfig, seed: int) -> None:
        _require_extra("textworld")
        self._create_environment = _TextWorldEnvironment
        self._target_reward = 1.0
        self.train, self.heldout = load_split(
            config, self._parse_row, find_files=_find_game_files, read_file=_read_game_row
        )

    def _parse_row(self, task_id: str, row: Row) -> Task:
        game_digest = hashlib.sha256(Path(row["game"]).read_bytes()).hexdigest()
        return Task(row["name"], self.name, row.get("level", "all"), row["goal"], row, game_digest)


class _TextWorldEnvironment:
    """Passes only admissible commands to the game, because its interpreter also has commands that write files."""

    def __init__(self, row: Row) -> None:
        import textworld

        wrappers = []
        if row["game"].endswith(_ALFWORLD_SUFFIX):
            from alfworld.agents.environment.alfred_tw_env import AlfredDemangler

            wrappers.append(AlfredDemangler)
        self._game = textworld.start(row["game"], textworld.EnvInfos(won=True, admissible_commands=True), wrappers)

    def reset(self) -> str:
        self._state = self._game.reset()
        # The feedback starts with a banner that is drawn in dollar signs.
        return _clean_feedback(self._state.feedback.rpartition("$$")[2])

    def step(self, command: str) -> tuple[str, float, bool, dict[str, Any]]:
        admissible_commands = {text.casefold(): text for text in self._state["admissible_commands"]}
        command = " ".join(command.casefold().split())
        is_done = False
        if command == "help":
            observation = ", ".join(admissible_commands)
        elif command in admissible_commands:
            self._state, _, is_done = self._game.step(admissible_commands[command])
            observation = _clean_feedback(self._state.feedback)
        else:
            observation = "Nothing happens."
        return observation, 0.0, is_done, {"won": self._state["won"]}

    def close(self) -> None:
        self._game.close()


def _require_extra(package: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise UsageError(f"these games need the `{package}` extra")


def _find_game_files(path: Path) -> list[Path]:
    if not path.exists():
        raise UsageError(f"there is no file or directory {path}")
    files = list_visible_files(path) if path.is_dir() else [path]
    return [file for file in files if file.suffix in (_TEXTWORLD_SUFFIX, _ALFWORLD_SUFFIX)]


def _read_game_row(game_path: Path) -> Rows:
    """Yield one row for a solvable game. It is read from JSON metadata: starting thousands of games takes minutes."""
    is_alfworld = game_path.suffix == _ALFWORLD_SUFFIX
    metadata_path = game_path if is_alfworld else game_path.with_suffix(".json")
    build_row = _build_alfworld_row if is_alfworld else _build_textworld_row
    try:
        metadata = json.loads(metadata_path.read_bytes())
        row = build_row(game_path, metadata)
    except (OSError, ValueError, LookupError) as error:
        raise UsageError(f"{metadata_path} does not describe a game: {error}") from error
    if metadata.get("solvable", True):
        yield 1, row | {"game": str(game_path.absolute())}


def _build_textworld_row(game_path: Path, metadata: dict[str, Any]) -> Row:
    return {
        "name": game_path.name,
        "goal": metadata["objective"],
        "walkthrough": metadata["metadata"].get("walkthrough"),
    }


def _build_alfworld_row(game_path: Path, metadata: dict[str, Any]) -> Row:
    """Take the name and the level from ALFWorld's layout, TASK_TYPE-DETAILS/TRIAL/game.tw-pddl."""
    _require_extra("alfworld")
    return {
        "name": "/".join(game_path.parts[-3:-1]),
        "goal": re.findall(r"Your task is to: [^\"]*", metadata["grammar"])[0],
        "level": game_path.parent.parent.name.partition("-")[0],
        "walkthrough": metadata.get("walkthrough"),
    }


def _clean_feedback(text: str) -> str:
    """Remove the input prompt, the status line and blank lines."""
    text = re.sub(r"(?m)^>.*$", "", text)
    return re.sub(r"\n\s*\n+", "\n", text).strip()
