"""The resources of a run that are opened and validated before any model loads."""

from dataclasses import dataclass

from orchestrator.agent.prompts import Prompts
from orchestrator.config import Config
from orchestrator.reporting.terminal import Terminal
from orchestrator.sandbox.protocol import Sandbox
from orchestrator.storage.run_directory import RunDirectory
from orchestrator.tasks.pool import TaskPool
from skills.library import Commit, Library
from skills.lifecycle import SkillLifecycle


@dataclass(frozen=True)
class RunInputs:
    config: Config
    run_directory: RunDirectory
    pool: TaskPool
    prompts: Prompts
    sandbox: Sandbox
    library: Library
    lifecycle: SkillLifecycle
    last_commit: Commit | None
    """The commit to resume from, or None at a run's first start."""
    terminal: Terminal
