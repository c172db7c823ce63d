"""Resolves the overrides of `r2orch eval` to the agent that is scored and the config that selects its tasks."""

import sys
from collections.abc import Sequence
from pathlib import Path

from orchestrator.config import API_CONCURRENCY, Config, SourceConfig
from orchestrator.errors import UsageError
from orchestrator.overrides.applicable import require_applicable
from orchestrator.overrides.composition import get_selected_groups, override_saved_config
from orchestrator.serving.stored_agent import StoredAgent, add_seed_cards, find_agent, find_model, remove_task_source
from orchestrator.storage.saved_config import Settings, list_task_sources


def resolve_evaluation_target(overrides: Sequence[str]) -> tuple[Config, StoredAgent]:
    """Return the config and the agent to evaluate. `overrides` apply on top of a stored run's settings."""
    override_values = _parse_overrides(overrides)
    if "run_dir" in override_values and override_values.keys() & {"model", "model.name", "eval.api.url"}:
        raise UsageError("run_dir already selects the model to score: remove model, model.name and eval.api.url")
    stored_agent = find_agent(override_values["run_dir"]) if "run_dir" in override_values else None
    if stored_agent:
        stored_agent.require_compatible(overrides)
    if not (stored_agent or get_selected_groups(override_values) & {"tasks", "tasks.family"}):
        raise UsageError(
            "no tasks to score: set run_dir=DIRECTORY, or a model and tasks such as model=smollm2 tasks=gsm8k"
        )

    base_settings = _get_base_settings(stored_agent, override_values)
    config_overrides = [override for override in overrides if not override.startswith("run_dir=")]
    config = override_saved_config(base_settings, config_overrides)
    uses_endpoint = bool(config.eval.api.url or config.model.api.url)
    api_setting = "eval.api" if config.eval.api.url else "model.api"
    require_applicable(f"eval with {api_setting}.url" if uses_endpoint else "eval", overrides)
    if not (stored_agent or config.model.name or uses_endpoint):
        raise UsageError("no model to score: set run_dir=DIRECTORY, model=NAME, or eval.api.url and eval.api.model")

    # An experiment can set the count too, which then differs from the inherited one.
    inherited_count = base_settings.get("tasks", {}).get("heldout", SourceConfig.heldout)
    has_explicit_count = "tasks.heldout" in override_values or config.tasks.heldout != inherited_count
    trained_sources = list_task_sources(stored_agent.settings) if stored_agent else []
    for source in (config.tasks, *config.tasks.mix):
        if _hold_out_untrained_source(source, trained_sources) and not has_explicit_count:
            source.heldout = sys.maxsize

    if stored_agent is None:
        stored_agent = StoredAgent({}, "") if uses_endpoint else find_model(config.model.name or "")
    return config, add_seed_cards(stored_agent, config, overrides)


def _parse_overrides(overrides: Sequence[str]) -> dict[str, str]:
    parts = (override.lstrip("+").partition("=") for override in overrides)
    return {key: value for key, _, value in parts}


def _get_base_settings(stored_agent: StoredAgent | None, override_values: dict[str, str]) -> Settings:
    """Return the settings that the overrides apply to: the agent's, without the task sources that they replace."""
    settings = dict(stored_agent.settings) if stored_agent else {}
    if "tasks" in get_selected_groups(override_values):
        settings.pop("tasks", None)
    elif stored_agent and "tasks.path" in override_values:
        settings["tasks"] = remove_task_source(settings["tasks"]) | {"mix": []}
    if "eval.api.url" in override_values:
        settings["rollout"] = {"concurrency": API_CONCURRENCY}
    return settings


def _hold_out_untrained_source(source: SourceConfig, trained_sources: Sequence[Settings]) -> bool:
    """Return whether the tasks to score come from a file or dataset that is not among `trained_sources`.

    If so, `source` is changed to read them as held-out tasks, so that all can be scored and not just a fifth.
    """

    def is_untrained(key: str, value: str | None) -> bool:
        return bool(value) and all(value != trained_source.get(key) for trained_source in trained_sources)

    path = _make_absolute(source.path)
    heldout_path = _make_absolute(source.heldout_path)
    if path and not is_untrained("path", path):
        return is_untrained("heldout_path", heldout_path)
    if path or heldout_path:
        source.path = None
        source.heldout_path = heldout_path or path
        return True
    if is_untrained("dataset", source.dataset):
        source.heldout_split = source.heldout_split or source.split
        source.split = ""
        return True
    return False


def _make_absolute(path: str | None) -> str | None:
    return path and str(Path(path).expanduser().absolute())
