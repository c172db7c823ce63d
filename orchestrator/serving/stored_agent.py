"""Reads what a run's directory, one of its checkpoints or an exported agent stores, without loading a model."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.agent.prompts import Prompts
from orchestrator.config import Config
from orchestrator.errors import UsageError
from orchestrator.models.adapters import get_adapter_base, is_adapter
from orchestrator.overrides.composition import override_saved_config
from orchestrator.runtime.files import read_jsonl
from orchestrator.storage.heldout_split import restore_heldout_split
from orchestrator.storage.library_access import open_library
from orchestrator.storage.prompts import deserialize_prompts, read_format_1_prompts, read_run_prompts, serialize_prompts
from orchestrator.storage.run_directory import PRE_RL_CYCLE, RunDirectory
from orchestrator.storage.saved_config import Settings, read_settings, resolve_paths
from orchestrator.tasks.contamination import require_unseen_tasks
from orchestrator.tasks.factory import get_family_name
from orchestrator.tasks.pool import load_task_pool
from orchestrator.tasks.table import TaskTable
from orchestrator.types import Task
from skills.cards import ANY_FAMILY, Card, deserialize_card, get_latest_decisions, serialize_card
from skills.formats.files import read_skills

_AGENT_FILE = "agent.json"
AGENT_FORMAT = 2
"""Format 2 has the prompts in `agent.json`, and `taught.jsonl` beside it."""


@dataclass(frozen=True)
class StoredAgent:
    settings: Settings
    """The saved config. It is empty for a model that is given by `model.name`, and for an endpoint."""
    base_model: str
    """A Hub id, or the directory of full weights. It is empty for an endpoint."""
    adapter_path: Path | None = None
    cards: Sequence[Card] = ()
    """The skills that were still in use."""
    run_directory: RunDirectory | None = None
    prompts: Prompts | None = None
    """The prompts that it was trained on, or None for a model that r2orch has not trained."""
    trained_tasks_path: Path | None = None
    cycle: int | None = None
    """The cycle of its checkpoint, if it is one."""

    def read_trained_digests(self) -> set[int]:
        """Return the `Task.digest` of every task that the weights were trained on."""
        rows = read_jsonl(self.trained_tasks_path) if self.trained_tasks_path else []
        last_cycle = math.inf if self.cycle is None else self.cycle
        recorded_digests = {digest for row in rows if row["cycle"] <= last_cycle for digest in row["tasks"]}
        return recorded_digests | self._list_unrecorded_digests()

    def require_unseen(self, tasks: Sequence[Task], name: str) -> None:
        """Raise `UsageError` if the weights, which the error calls `name`, were trained on any of `tasks`."""
        require_unseen_tasks(tasks, self.read_trained_digests(), name)

    def require_compatible(self, overrides: Sequence[str]) -> None:
        """Raise `UsageError` if `overrides` would replace the agent's weights by an endpoint."""
        if self.base_model and any(override.lstrip("+").startswith("model.api.") for override in overrides):
            raise UsageError("this agent has its own weights, so it does not use model.api; remove that setting")

    def _list_unrecorded_digests(self) -> set[int]:
        """Return all training tasks of a warm-started run of format 1, which did not record those that SFT used."""
        run_directory = self.run_directory
        if not (run_directory and run_directory.format_version == 1 and self.settings["warm_start"]["trees"]):
            return set()
        config = override_saved_config(self.settings, [])
        try:
            pool = load_task_pool(config.tasks, config.seed, config.sandbox.packages)
        except UsageError:  # Its task files no longer exist.
            return set()
        restore_heldout_split(pool, run_directory)
        tables = [family.train for family in pool.families.values() if isinstance(family.train, TaskTable)]
        return {task.digest() for table in tables for task in table}


def find_agent(location: str | Path) -> StoredAgent:
    """Return the agent at `location`: an export, a checkpoint, or a run, of which the last checkpoint is taken."""
    path = Path(location).expanduser().absolute()
    if (path / _AGENT_FILE).is_file():
        return _read_agent_file(path)
    is_checkpoint = _is_checkpoint_path(path)
    run_directory = RunDirectory(path.parents[1] if is_checkpoint else path)
    if run_directory.read_identity() is None or not path.is_dir():
        raise UsageError(f"{location} is not a run's directory, one of its checkpoints or an exported agent")
    if run_directory.last_checkpoint_cycle < 0:
        raise UsageError(f"{location} has no checkpoint yet")
    checkpoint_path = path if is_checkpoint else run_directory.get_checkpoint_path(run_directory.last_checkpoint_cycle)
    if (checkpoint_path / "links.safetensors").exists():
        raise UsageError(f"{location} is a latent team: `r2orch team eval` scores it, and workers.NAME.team calls it")

    settings = read_settings(run_directory.path)
    cycle = _parse_checkpoint_cycle(checkpoint_path)
    has_adapter = bool(settings["model"]["lora_rank"]) and not _uses_endpoint(settings)
    weights_location = "" if _uses_endpoint(settings) else str(checkpoint_path)
    return StoredAgent(
        settings=settings,
        base_model=get_base_model(run_directory, settings["model"]["name"]) if has_adapter else weights_location,
        adapter_path=checkpoint_path if has_adapter else None,
        cards=_read_cards_in_use(run_directory, cycle, include_later_edits=not is_checkpoint),
        run_directory=run_directory,
        prompts=read_run_prompts(run_directory),
        trained_tasks_path=run_directory.trained_tasks_path,
        cycle=cycle,
    )


def find_model(name: str) -> StoredAgent:
    """Return the model that `model.name` refers to. Weights that r2orch stored keep their prompts and trained tasks."""
    path = Path(name).expanduser().absolute()
    if (path / _AGENT_FILE).is_file():
        exported_agent = _read_agent_file(path)
        if not exported_agent.base_model:
            raise UsageError(f"model.name: {name} is an agent on an endpoint, and has no weights")
        return StoredAgent(
            {}, name, prompts=exported_agent.prompts, trained_tasks_path=exported_agent.trained_tasks_path
        )
    model = StoredAgent({}, get_adapter_base(path), adapter_path=path) if is_adapter(name) else StoredAgent({}, name)
    is_checkpoint = _is_checkpoint_path(path)
    run_directory = RunDirectory(path.parents[1] if is_checkpoint else path.parent)
    is_warm_start = path == run_directory.warm_start_path
    if not (path.is_dir() and (is_checkpoint or is_warm_start) and run_directory.read_identity()):
        return model
    return replace(
        model,
        cycle=PRE_RL_CYCLE if is_warm_start else _parse_checkpoint_cycle(path),
        prompts=read_run_prompts(run_directory),
        trained_tasks_path=run_directory.trained_tasks_path,
    )


def get_base_model(run_directory: RunDirectory, model_name: str) -> str:
    """Return the weights that RL started from. Format 1 started from an adapter's base, and not from the adapter."""
    if run_directory.warm_start_path.exists():
        return str(run_directory.warm_start_path.absolute())
    return get_adapter_base(Path(model_name)) if is_adapter(model_name) else model_name


def add_seed_cards(stored_agent: StoredAgent, config: Config, overrides: Sequence[str]) -> StoredAgent:
    """Add the cards of `skills.seed_file`, unless that setting only comes from the stored run's config."""
    is_overridden = any(override.lstrip("+").startswith("skills.seed_file=") for override in overrides)
    if not config.skills.seed_file or (stored_agent.settings and not is_overridden):
        return stored_agent
    family_names = [get_family_name(source.family) for source in (config.tasks, *config.tasks.mix)]
    seed_cards = read_skills(Path(config.skills.seed_file).expanduser()).cards
    if not any(card.family in (ANY_FAMILY, *family_names) for card in seed_cards):
        raise UsageError(f"skills.seed_file has no card of the family {' or '.join(family_names)}")
    cards_by_name = {card.name: card for card in (*stored_agent.cards, *seed_cards)}
    return replace(stored_agent, cards=list(cards_by_name.values()))


def remove_task_source(source: Settings) -> Settings:
    """Return the settings of a family without those that locate and filter its tasks."""
    return source | {"path": None, "heldout_path": None, "dataset": None, "levels": []}


def write_agent_file(directory: Path, settings: Settings, prompts: Prompts, cards: Sequence[Card]) -> None:
    """Write the agent.json of an export. Its cards omit `sources`, the ids of the run's tasks."""
    skills = [serialize_card(card) for card in cards]
    for skill in skills:
        del skill["sources"]
    values = {"format": AGENT_FORMAT, "settings": settings, "prompts": serialize_prompts(prompts), "skills": skills}
    (directory / _AGENT_FILE).write_text(json.dumps(values, indent=2) + "\n")


def _read_agent_file(directory: Path) -> StoredAgent:
    try:
        values = json.loads((directory / _AGENT_FILE).read_bytes())
        format_version = values["format"]
        if format_version not in range(1, AGENT_FORMAT + 1):
            raise UsageError(f"{directory} has format {format_version}, and this version reads up to {AGENT_FORMAT}")
        settings = resolve_paths(values["settings"], directory)
        cards = [deserialize_card(skill) for skill in values["skills"]]
        prompts = _migrate_format_1(settings) if format_version == 1 else deserialize_prompts(values["prompts"])
    except (ValueError, LookupError, TypeError) as error:
        raise UsageError(f"{directory / _AGENT_FILE} was not written by r2orch export") from error
    return StoredAgent(
        settings=settings,
        base_model="" if _uses_endpoint(settings) else str(directory),
        cards=cards,
        prompts=prompts,
        trained_tasks_path=RunDirectory(directory).trained_tasks_path,
    )


def _migrate_format_1(settings: Settings) -> Prompts:
    """Return the prompts of format 1, and unset `rollout.instructions` if it is a copy of the built-in ones."""
    prompts = read_format_1_prompts()
    rollout = settings["rollout"]
    may_delegate = settings["limits"]["max_depth"] > 0
    if rollout["instructions"] == prompts.format_instructions(may_delegate, rollout["mention_inherit"]):
        rollout["instructions"] = None
    return prompts


def _read_cards_in_use(run_directory: RunDirectory, cycle: int, include_later_edits: bool) -> list[Card]:
    """Return the cards in use at `cycle`. `include_later_edits` adds the admin changes since, pending ones included."""
    decisions, pending_decisions = open_library(str(run_directory.path)).get_history()
    applied_decisions = [decision for decision in decisions if decision.cycle <= cycle]
    if include_later_edits:
        applied_decisions += [decision for decision in decisions if decision.cycle > cycle and decision.admin_id]
        applied_decisions += pending_decisions
    return [decision.card for decision in get_latest_decisions(applied_decisions).values() if decision.state.in_use]


def _uses_endpoint(settings: Settings) -> bool:
    return bool(settings["model"].get("api", {}).get("url"))


def _is_checkpoint_path(path: Path) -> bool:
    return path.parent.name == "checkpoints"


def _parse_checkpoint_cycle(checkpoint_path: Path) -> int:
    number = checkpoint_path.name.removeprefix("cycle-")
    if not number.isdecimal():
        raise UsageError(f"{checkpoint_path} is not a checkpoint: expected a name such as cycle-000010")
    return int(number)
