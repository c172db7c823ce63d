"""Builds the worker models and the judge that a config names. Each kind's libraries are imported only if it is used."""

from orchestrator.config import Config, WorkerConfig
from orchestrator.errors import UsageError
from orchestrator.inference.worker import Worker
from orchestrator.inference.worker_pool import WorkerPool
from orchestrator.rollout.scoring import NodeScorer


def build_worker_pool(config: Config) -> WorkerPool:
    workers = {
        name: (build_worker(worker_config, f"workers.{name}", config), worker_config)
        for name, worker_config in config.workers.items()
    }
    return WorkerPool(workers)


def build_worker(worker_config: WorkerConfig, config_key: str, config: Config) -> Worker:
    """Return an endpoint client, a latent team or a local model. Errors call `worker_config` by `config_key`."""
    if worker_config.url:
        from orchestrator.inference.endpoint_worker import EndpointClient

        return EndpointClient(worker_config, config_key)
    if worker_config.team:
        from orchestrator.latent.worker import TeamWorker

        return TeamWorker(worker_config.team, worker_config, config)
    if not worker_config.model:
        raise UsageError(f"{config_key} needs a model, a url and a model, or a team")
    from orchestrator.inference.local_worker import LocalWorker

    return LocalWorker(worker_config.model, worker_config, config)


def build_scorer(config: Config) -> NodeScorer:
    uses_judge = "judge" in (config.scoring.roots, config.scoring.children)
    judge = build_worker(config.scoring.judge, "scoring.judge", config) if uses_judge else None
    return NodeScorer(config.scoring, judge)
