"""Runs `r2orch train` as a Hydra application, so that `-m`, launchers, sweepers and `--config-dir` work."""

import argparse
import hashlib
import os
import re
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig

from orchestrator.errors import SECRET_PARAMETER, UsageError
from orchestrator.overrides.composition import CONFIG_MODULE, add_implied_presets, format_hydra_error, validate_config
from orchestrator.runtime.patching import override_attribute, override_environment
from orchestrator.storage.run_identity import get_default_run_path
from orchestrator.trainer.world import get_world

_SECRET_URL = re.compile(rf"\w[\w+]*://(?:[^/:@\s]*:[^/\s]*@|[^\s'\"]*(?:password=|{SECRET_PARAMETER}))[^\s'\",\]}}]*")
_IGNORED_IN_SWEEP_NAME = re.compile(r"\+*(cycles|rollouts|stop_at|launcher|hydra|wandb)\b")
"""Matches the overrides that set a sweep's duration or location, and so may change when it resumes."""


def launch_training(arguments: Sequence[str]) -> None:
    """Run one training job, or with `-m` a sweep. `arguments` are Hydra's overrides and flags, in any order."""
    flags = [argument for argument in arguments if "=" not in argument or argument.startswith("-")]
    flag_names = {flag.partition("=")[0] for flag in flags}
    if flag_names & {"-m", "--multirun"} and flag_names & {"-c", "--cfg", "-i", "--info"}:
        raise UsageError("--cfg and --info describe one job; leave out -m, and give each setting one value")
    overrides, secret_variables = _extract_secret_urls([argument for argument in arguments if argument not in flags])

    sweep_name = _compute_sweep_name(overrides)
    run_dir = next((override.partition("=")[2] for override in overrides if override.startswith("run_dir=")), "")
    is_run_dir_per_job = "," in run_dir or "$" in run_dir  # It is swept or interpolated.
    sweep_parent = os.path.expanduser(run_dir.strip("'\"")) if run_dir and not is_run_dir_per_job else "runs"
    job_errors: list[Exception] = []

    @hydra.main(f"pkg://{CONFIG_MODULE}", "config", version_base="1.3")
    def run_hydra_job(raw_config: DictConfig) -> float | None:
        from orchestrator.launcher.job import run_job

        if HydraConfig.get().mode is RunMode.MULTIRUN:
            return _run_multirun_job(raw_config, sweep_name, is_run_dir_per_job)
        try:
            return run_job(validate_config(raw_config))
        except Exception as error:  # It is raised outside Hydra, which would first print the full command line.
            job_errors.append(error)
            return None

    # Hydra requires the overrides to be contiguous.
    sweep_directory_override = f"hydra.sweep.dir='{os.path.join(sweep_parent, sweep_name)}'"
    argv = ["r2orch train", sweep_directory_override, *add_implied_presets(overrides), *flags]
    try:
        with (
            override_environment(secret_variables | {"HYDRA_FULL_ERROR": "1"}),
            override_attribute(sys, "argv", argv),
            _drop_non_string_help(),
        ):
            run_hydra_job()
    except HydraException as error:
        raise UsageError(format_hydra_error(error)) from error
    if job_errors:
        raise job_errors[0]


def _extract_secret_urls(overrides: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Replace each URL with credentials by an environment variable, and return the new overrides and the variables.

    Hydra and its launchers write the overrides to logs and files.
    """
    variables: dict[str, str] = {}

    def replace_with_variable(url: re.Match[str]) -> str:
        name = f"R2ORCH_URL_{len(variables)}"
        variables[name] = url[0]
        return f"${{oc.env:{name}}}"

    return [_SECRET_URL.sub(replace_with_variable, override) for override in overrides], variables


def _compute_sweep_name(overrides: Sequence[str]) -> str:
    defining_overrides = sorted(override for override in overrides if not _IGNORED_IN_SWEEP_NAME.match(override))
    return f"sweep-{hashlib.sha256(repr(defining_overrides).encode()).hexdigest()[:8]}"


def _run_multirun_job(raw_config: DictConfig, sweep_name: str, is_run_dir_per_job: bool) -> float | None:
    from orchestrator.launcher.sweep_job import run_sweep_job

    if get_world().world_size > 1:
        raise UsageError("-m cannot run under torchrun or accelerate; start each run by itself")
    config = validate_config(raw_config)
    config.wandb.group = config.wandb.group or sweep_name
    if config.run_dir and not is_run_dir_per_job:
        config.run_dir = f"{config.run_dir}/{get_default_run_path(config).name}"
    hydra_config = HydraConfig.get()
    is_scheduled = "submitit" in hydra_config.launcher._target_
    return run_sweep_job(config, f"[{hydra_config.job.num}] ", is_scheduled)


def _drop_non_string_help() -> AbstractContextManager[None]:
    """Make argparse ignore a `help` that is not a string: Hydra 1.3 passes an object for --shell-completion."""
    original_add_argument = argparse.ArgumentParser.add_argument

    def add_argument(*names: Any, help: object = None, **options: Any) -> argparse.Action:
        return original_add_argument(*names, help=help if isinstance(help, str) else None, **options)

    return override_attribute(argparse.ArgumentParser, "add_argument", add_argument)
