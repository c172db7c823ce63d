"""Runs one training job in this process, from its config to its final summary.

The imports that load torch are deferred until `open_run` has validated the config.
"""

from orchestrator.config import Config
from orchestrator.errors import UsageError
from orchestrator.reporting.terminal import Terminal
from orchestrator.run.reporter import get_summary_score
from orchestrator.run.setup import open_run
from orchestrator.runtime.signals import DeferredStop
from orchestrator.trainer.world import get_world


def run_job(config: Config, label: str = "") -> float | None:
    """Train until a stop condition holds, and return the last held-out score, which is a sweeper's objective.

    `label` prefixes the output lines of a sweep's job. A probe and the ranks other than the master return None.
    """
    world = get_world()
    if config.model.api.url and world.world_size > 1:
        raise UsageError("a run with model.api.url has no weights to distribute: start it without torchrun")
    if not world.is_master:
        from orchestrator.trainer.learner import run_worker_rank

        run_worker_rank(config, world)
        return None
    if config.probe:
        from orchestrator.launcher.probe import run_probe

        with Terminal(label=label).live_display() as terminal:
            run_probe(config, terminal)
        return None
    return _run_master_rank(config, label, DeferredStop(world.launcher_pid))


def _run_master_rank(config: Config, label: str, deferred_stop: DeferredStop) -> float | None:
    with Terminal(label=label).live_display() as terminal, open_run(config, terminal) as run:
        from orchestrator.loop import run_training_loop

        try:
            with deferred_stop.defer_signals(run.stop_conditions.request_stop):
                run_training_loop(run)
        except KeyboardInterrupt:
            terminal.log_message("Stopped. The same command resumes from the last commit.")
            raise
        summary = run.reporter.write_summary()
        run.reporter.tracker.log_library(run.outer_loop.library)
    if not run.stop_conditions.is_finished:
        terminal.log_message(
            f"Stopped by a signal, with cycle {summary['cycles']} committed. The same command resumes."
        )
        deferred_stop.handle_pending_signal()
    terminal.log_run_summary(summary, run.reporter.run_directory.path, config, run.stop_conditions.is_idle)
    return get_summary_score(summary)
