"""Exports an agent to one self-contained directory, which needs neither its run nor its database."""

import importlib.util
import itertools
import shutil
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import yaml

from orchestrator.config import Config
from orchestrator.errors import UsageError
from orchestrator.overrides.composition import override_saved_config
from orchestrator.runtime.files import require_empty_target, write_atomically, write_jsonl
from orchestrator.serving.stored_agent import StoredAgent, find_agent, remove_task_source, write_agent_file
from orchestrator.storage.prompts import resolve_prompts
from orchestrator.storage.run_directory import PRE_RL_CYCLE, RunDirectory
from orchestrator.storage.saved_config import CLASS_PATH_KEYS, Settings, list_task_sources, read_settings, replace_paths
from orchestrator.tasks.class_files import find_class_files
from orchestrator.tasks.factory import import_object

_EXPORTED_SECTIONS = ("seed", "model", "tasks", "limits", "sandbox", "rollout", "workers", "scoring", "skills")


def export(
    run_dir: str | Path, out: str | Path, best: bool = False, log_message: Callable[[str], None] = lambda text: None
) -> Path:
    """Export `run_dir`, a run's directory or one of its checkpoints, to the new or empty directory `out`.

    Of a run this takes the last checkpoint, or with `best` the one with the best held-out score. The export
    of a run without weights names its endpoint, and holds no key.
    """
    stored_agent = find_agent(_find_best_checkpoint(run_dir) if best else run_dir)
    output_directory = require_empty_target(Path(out))
    config = override_saved_config(stored_agent.settings, [])
    settings = _build_export_settings(config)
    prompts = resolve_prompts(stored_agent.prompts, config, families=())
    with write_atomically(output_directory) as partial_directory:
        partial_directory.mkdir(parents=True, exist_ok=True)
        if stored_agent.base_model:
            _save_merged_weights(stored_agent, partial_directory)
        _copy_referenced_files(settings, partial_directory)
        write_agent_file(partial_directory, settings, prompts, stored_agent.cards)
        trained_tasks = {"cycle": PRE_RL_CYCLE, "tasks": sorted(stored_agent.read_trained_digests())}
        write_jsonl(RunDirectory(partial_directory).trained_tasks_path, [trained_tasks])
    log_message(_describe_checkpoint(stored_agent))
    return output_directory


def _save_merged_weights(stored_agent: StoredAgent, directory: Path) -> None:
    from orchestrator.models.policy import load_merged_model

    model, tokenizer = load_merged_model(stored_agent.base_model, stored_agent.adapter_path)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)


def _read_score_section(run_directory: RunDirectory) -> str:
    return override_saved_config(read_settings(run_directory.path), []).score_section


def _read_checkpoint_scores(run_directory: RunDirectory) -> dict[int, float]:
    """Return the held-out score of each evaluated cycle whose checkpoint is kept."""
    key = f"{_read_score_section(run_directory)}/success"
    return {
        row["cycle"]: row[key]
        for row in run_directory.read_metrics()
        if key in row and run_directory.get_checkpoint_path(row["cycle"]).is_dir()
    }


def _find_best_checkpoint(run_dir: str | Path) -> Path:
    run_directory = RunDirectory(Path(run_dir).expanduser())
    scores = _read_checkpoint_scores(run_directory) if run_directory.read_identity() else {}
    if not scores:
        raise UsageError(f"--best needs the directory of a run with an evaluated checkpoint, and {run_dir} is not one")
    return run_directory.get_checkpoint_path(max(scores, key=scores.__getitem__))


def _describe_checkpoint(stored_agent: StoredAgent) -> str:
    cycle = stored_agent.cycle
    if stored_agent.run_directory is None or cycle is None:
        return f"Exported the agent {stored_agent.base_model or stored_agent.settings['model']['api']['model']}."
    scores = _read_checkpoint_scores(stored_agent.run_directory)
    text = f"Exported the checkpoint of cycle {cycle}"
    score_name = "zero-skill success" if _read_score_section(stored_agent.run_directory) == "zero_skill" else "success"
    text += f", with {score_name} {scores[cycle]:.2f}." if cycle in scores else "."
    if scores:
        best_cycle = max(scores, key=scores.__getitem__)
        if cycle not in scores or scores[best_cycle] > scores[cycle]:
            text += f" --best takes cycle {best_cycle}, with {scores[best_cycle]:.2f}."
    return text


def _build_export_settings(config: Config) -> Settings:
    """Return the settings that inference needs, without those that refer to the run's data or its machine."""
    settings = {key: value for key, value in asdict(config).items() if key in _EXPORTED_SECTIONS}
    settings["model"] |= {"name": None, "lora_rank": 0, "device": "auto"}
    settings["skills"] |= {"seed_file": None, "seed_run": None}
    del settings["skills"]["writer"]
    first_source, *mix = (
        remove_task_source(source) | {"family": _convert_to_file_reference(source["family"])}
        for source in list_task_sources(settings)
    )
    settings["tasks"] = first_source | {"mix": mix}
    return settings


def _convert_to_file_reference(family: str) -> str:
    """Return `module.Class` as `file.py:Class` if the module is a single file, so that the export copies it.

    A class in a package keeps its name, and the package must be installed where the agent runs.
    """
    is_built_in = "." not in family and ":" not in family
    if is_built_in or ".py:" in family:
        return family
    family_class = import_object(family)
    spec = importlib.util.find_spec(family_class.__module__)
    return f"{spec.origin}:{family_class.__name__}" if spec and not spec.parent else family


def _copy_referenced_files(settings: Settings, output_directory: Path) -> None:
    """Copy the local files that `settings` names into `output_directory`, and make their paths relative to it."""
    indices = itertools.count()
    option_values = [value for source in list_task_sources(settings) for value in source["options"].values()]

    def copy_path(key: str, path: Path) -> Path:
        relative_directory = Path("files", str(next(indices)))
        source_paths = find_class_files(path, option_values) if key in CLASS_PATH_KEYS else [path]
        for source_path in source_paths:
            target_path = output_directory / relative_directory / source_path.relative_to(path.parent)
            target_path.parent.mkdir(parents=True, exist_ok=True)
            if source_path.is_dir():
                shutil.copytree(source_path, target_path)
            else:
                shutil.copy(source_path, target_path)
        if key == "team":
            _copy_team_models(output_directory / relative_directory / path.name)
        return relative_directory / path.name

    replace_paths(settings, copy_path)


def _copy_team_models(team_directory: Path) -> None:
    """Copy each local model of a team's members into `team_directory` once, and update the team's config."""
    config_path = team_directory / "config.yaml"
    settings = yaml.safe_load(config_path.read_bytes())
    copied_paths: dict[str, str] = {}
    for member in (settings["team"], *settings["team"]["members"].values()):
        model = member["model"]
        if model and Path(model).is_absolute():
            if model not in copied_paths:
                copied_paths[model] = f"models/{len(copied_paths)}"
                shutil.copytree(model, team_directory / copied_paths[model])
            member["model"] = copied_paths[model]
    config_path.write_text(yaml.safe_dump(settings, sort_keys=False))
