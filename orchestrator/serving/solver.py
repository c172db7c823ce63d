"""Solves a user's goal with a stored agent, in one tree that is not scored."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from orchestrator.config import Config, ScoringConfig
from orchestrator.errors import Outage, UsageError
from orchestrator.overrides.applicable import require_applicable
from orchestrator.overrides.composition import override_saved_config
from orchestrator.rollout.node import ProgressCallback
from orchestrator.rollout.tree import RolloutRequest
from orchestrator.runtime.background_loop import BackgroundLoop
from orchestrator.runtime.files import list_visible_files
from orchestrator.serving.loaded_agent import load_agent
from orchestrator.serving.stored_agent import StoredAgent, add_seed_cards, find_agent, remove_task_source
from orchestrator.storage.saved_config import list_task_sources
from orchestrator.tasks.pool import load_task_pool
from orchestrator.types import JsonValue, StopReason, Task, Tree

_MIB = 1 << 20
_MAX_CONTEXT_FILE_MIB = 256


@dataclass(frozen=True)
class Solution:
    tree: Tree

    @property
    def finished(self) -> bool:
        """Whether the root called `finish` before it reached a limit."""
        return self.tree.nodes[0].stop_reason is StopReason.FINISHED

    @property
    def value(self) -> JsonValue:
        return self.tree.nodes[0].value


class Solver:
    """An exported agent, a run or a checkpoint, loaded once for many goals. Close it, or use it in a `with`."""

    def __init__(self, agent: str | Path, overrides: Sequence[str] = ()) -> None:
        stored_agent = find_agent(agent)
        config = _compose_solver_config(stored_agent, overrides)
        stored_agent = add_seed_cards(stored_agent, config, overrides)
        self._config = config
        self._data_directory = _find_data_directory(stored_agent, config.tasks.family)
        with self._enter_data_directory():
            self._families = load_task_pool(config.tasks, config.seed, config.sandbox.packages).families
        self._exit_stack = contextlib.ExitStack()
        self._loaded_agent = self._exit_stack.enter_context(load_agent(config, stored_agent, self._families, Path()))

    def solve(
        self,
        goal: str,
        context: JsonValue = None,
        family: str | None = None,
        on_progress: ProgressCallback | None = None,
    ) -> Solution:
        """Solve `goal`, with the JSON data `context`. `family` selects the tools of an agent that has several."""
        family_name = family or next(iter(self._families))
        if family_name not in self._families:
            raise UsageError(f"this agent has no family {family_name!r}; it has {', '.join(self._families)}")
        max_context_mib = self._config.limits.cell_memory_mb // 8
        if len(json.dumps(context)) > max_context_mib * _MIB:
            raise UsageError(f"the context is over {max_context_mib} MiB, an eighth of limits.cell_memory_mb")
        with self._enter_data_directory():
            return self._solve_task(Task("posed", family_name, "", goal), context, on_progress)

    def close(self) -> None:
        self._exit_stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def _enter_data_directory(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.chdir(self._data_directory) if self._data_directory else contextlib.nullcontext()

    def _solve_task(self, task: Task, context: JsonValue, on_progress: ProgressCallback | None) -> Solution:
        try:
            episode = self._families[task.family].pose(task.goal, context)
        except UsageError, Outage:
            raise
        except Exception as error:
            raise Outage("task", f"{task.family} could not start: {type(error).__name__}: {error}") from error
        request = RolloutRequest(
            task=task,
            seed=self._config.seed,
            temperature=self._config.eval.temperature,
            snapshot=self._loaded_agent.skill_snapshot,
            posed_episode=episode,
            on_progress=on_progress,
        )
        agent = self._loaded_agent.agent
        # The calling thread may already run an event loop, as in a notebook.
        with contextlib.closing(BackgroundLoop()) as background_loop:
            (tree,) = background_loop.submit_coroutine(agent.roll_out_async([request])).result()
        if tree.outage:
            raise Outage.from_text(tree.outage)
        agent.check_prompts_fit([tree])
        return Solution(tree)


def read_context(path: Path) -> JsonValue:
    """Return the text of the file `path`, or its parsed contents if its name ends in .json."""
    if path.stat().st_size > _MAX_CONTEXT_FILE_MIB * _MIB:
        raise UsageError(f"{path} is over {_MAX_CONTEXT_FILE_MIB} MiB")
    try:
        text = path.read_text("utf-8-sig")
        return json.loads(text) if path.suffix.lower() == ".json" else text
    except UnicodeError as error:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON: {error}") from error


def _compose_solver_config(stored_agent: StoredAgent, overrides: Sequence[str]) -> Config:
    """Return the agent's config under `overrides`, without tasks or a judge, and by default with the local sampler."""
    first_source, *mix = (
        remove_task_source(source) | {"heldout": 0, "generated": 0}
        for source in list_task_sources(stored_agent.settings)
    )
    settings = stored_agent.settings | {"tasks": first_source | {"mix": mix}, "sampler": {"kind": "local"}}
    stored_agent.require_compatible(overrides)
    config = override_saved_config(settings, overrides)
    require_applicable("solve with model.api.url" if config.model.api.url else "solve", overrides)
    return replace(config, scoring=ScoringConfig())


def _find_data_directory(stored_agent: StoredAgent, family: str) -> Path | None:
    """Return the directory of an exported class that has data files, which it may open by relative paths."""
    if stored_agent.run_directory or ".py:" not in family:
        return None
    directory = Path(family.rpartition(":")[0]).parent
    has_data = any(file.suffix not in (".py", ".pyc") for file in list_visible_files(directory))
    return directory if has_data else None
