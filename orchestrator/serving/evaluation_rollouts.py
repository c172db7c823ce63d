"""Generates an evaluation's trees into its directory. Results are saved chunk by chunk, so the same call resumes."""

import contextlib
import hashlib
import itertools
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.config import Config, ModelConfig, RolloutConfig
from orchestrator.errors import Outage, UsageError
from orchestrator.rollout.dispatcher import RolloutDispatcher
from orchestrator.rollout.tree import RolloutRequest
from orchestrator.runtime.files import append_jsonl, lock_directory, read_jsonl, write_atomically, write_jsonl
from orchestrator.seeds import derive_seed
from orchestrator.serving.loaded_agent import LoadedAgent, get_policy_endpoint, load_agent
from orchestrator.serving.stored_agent import StoredAgent
from orchestrator.storage import trees
from orchestrator.storage.prompts import resolve_prompts, serialize_prompts
from orchestrator.storage.run_directory import RunDirectory
from orchestrator.storage.run_identity import compute_fingerprint, compute_model_version
from orchestrator.storage.saved_config import redact_settings, serialize_config
from orchestrator.tasks.class_files import hash_class_files
from orchestrator.tasks.protocol import Family
from orchestrator.types import Task, Tree
from skills.retrieval import SkillSnapshot

_MAX_CHUNK_TREES = 256
_CHUNK_TREES_PER_SLOT = 4
"""A chunk has at most this many trees for each slot of `rollout.concurrency`."""
_METADATA_FILE = "evaluation.json"
_RESULTS_FILE = "results.jsonl"

type Result = dict[str, Any]
"""A line of `results.jsonl`."""


class _Condition(NamedTuple):
    agent_kind: str
    """Either "recursive" or "single"."""
    skills: str
    """Either "with" or "without"."""


@dataclass(frozen=True)
class _Trial:
    task_index: int
    sample_index: int
    task: Task


@dataclass(frozen=True)
class Evaluation:
    config: Config
    stored_agent: StoredAgent
    families: Mapping[str, Family]
    tasks: Sequence[Task]
    api_setting: str = "eval.api"
    """The name that errors give `config.eval.api`."""

    def compute_id(self, ignored: Sequence[str] = ()) -> str:
        """Hash everything that determines a tree's result, except the keys in `ignored`.

        The conditions and the sample count are not hashed, so a later call may add to them.
        """
        config = self.config
        stored_agent = self.stored_agent
        api = get_policy_endpoint(config)
        relevant_config = Config(
            seed=config.seed,
            model=ModelConfig(template_args=config.model.template_args),
            tasks=config.tasks,
            limits=config.limits,
            rollout=RolloutConfig(
                instructions=config.rollout.instructions, mention_inherit=config.rollout.mention_inherit
            ),
            workers=config.workers,
            scoring=config.scoring,
            skills=replace(config.skills, seed_file=None),  # The file that a run started from may no longer exist.
        )
        prompts = resolve_prompts(stored_agent.prompts, config, self.families.values())
        weight_locations = [location for location in (stored_agent.base_model, stored_agent.adapter_path) if location]
        settings = compute_fingerprint(relevant_config) | {
            "weights": [compute_model_version(str(location)) for location in weight_locations],
            "skills": [card.id for card in stored_agent.cards],
            "eval": [config.eval.temperature, config.eval.single_steps, api.model],
            "url": redact_settings(api.url),
            "prompts": serialize_prompts(replace(prompts, template_date=None)),
            "code": [hash_class_files(source) for source in (config.tasks, *config.tasks.mix)],
            "tasks": [task.digest() for task in self.tasks],
        }
        settings = {key: value for key, value in settings.items() if key not in ignored}
        return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]

    @staticmethod
    def read_stored_id(directory: Path) -> str | None:
        metadata_path = directory / _METADATA_FILE
        return json.loads(metadata_path.read_bytes())["id"] if metadata_path.exists() else None

    @contextlib.contextmanager
    def claim_directory(self, directory: Path, evaluation_id: str) -> Iterator[None]:
        """Lock `directory` for this evaluation. Reject one that holds a run, other results or unrelated files."""
        metadata_path = directory / _METADATA_FILE
        if RunDirectory(directory).read_identity():
            raise UsageError(f"{directory} is a run's directory; set eval.out to a separate directory")
        if not metadata_path.exists() and any((directory / name).exists() for name in ("scores.json", "trees")):
            raise UsageError(f"{directory} is not an evaluation's directory, and its files would be overwritten")
        with lock_directory(directory, "evaluation"):
            if (directory / _RESULTS_FILE).exists() and self.read_stored_id(directory) != evaluation_id:
                raise UsageError(f"{directory} holds the results of another model, other tasks or other settings")
            with write_atomically(metadata_path) as partial_path:
                metadata = {"id": evaluation_id, "settings": serialize_config(self.config)}
                partial_path.write_text(json.dumps(metadata, indent=2))
            yield

    def collect_results(self, directory: Path, report_status: Callable[[str], None]) -> list[Result]:
        """Return a result for each trial. Unknown results are not saved, so the next call retries them."""
        conditions = self._list_conditions()
        results = self._read_stored_results(directory, conditions)
        chunks = list(self._iterate_chunks(conditions, results))
        if not chunks:
            return results

        report_status("loading the model")
        remaining_count = sum(len(trials) for _, trials in chunks)
        last_file_number = max(map(trees.get_file_number, directory.glob("trees/test-*.parquet")), default=-1)
        with load_agent(self.config, self.stored_agent, self.families, directory, self.api_setting) as loaded_agent:
            for file_number, (condition, trials) in enumerate(chunks, start=last_file_number + 1):
                report_status(f"{remaining_count:,} trees to go")
                trees_path = RunDirectory(directory).get_trees_path("test", file_number)
                new_results = self._evaluate_chunk(loaded_agent, condition, trials, trees_path)
                if all(result["outage"] for result in new_results):
                    raise Outage.from_text(new_results[0]["outage"])
                append_jsonl(directory / _RESULTS_FILE, (result for result in new_results if not result["outage"]))
                results += new_results
                remaining_count -= len(trials)
        return results

    def _list_conditions(self) -> list[_Condition]:
        eval_config = self.config.eval
        if not self.config.limits.max_depth:
            agent_kinds = ["single"]
        elif eval_config.agents == "both":
            agent_kinds = ["recursive", "single"]
        else:
            agent_kinds = [eval_config.agents]
        skill_modes = [eval_config.skills]
        if eval_config.skills == "both":
            skill_modes = ["without", "with"] if self.stored_agent.cards else ["without"]
        return [_Condition(agent_kind, skills) for agent_kind in agent_kinds for skills in skill_modes]

    def _read_stored_results(self, directory: Path, conditions: Sequence[_Condition]) -> list[Result]:
        """Return the saved results that this call asks for."""
        stored_results = read_jsonl(directory / _RESULTS_FILE)
        if stored_results:  # Rewriting drops a partially written last line.
            write_jsonl(directory / _RESULTS_FILE, stored_results)
        return [
            result
            for result in stored_results
            if (result["agent"], result["skills"]) in conditions and result["sample"] < self.config.eval.samples
        ]

    def _iterate_chunks(
        self, conditions: Sequence[_Condition], results: Sequence[Result]
    ) -> Iterator[tuple[_Condition, list[_Trial]]]:
        """Yield the trials that have no result, in chunks of one condition, family and level."""

        def get_scope(indexed_task: tuple[int, Task]) -> tuple[str, str]:
            _, task = indexed_task
            return task.family, task.level

        indexed_tasks = sorted(enumerate(self.tasks), key=get_scope)
        completed = {(result["agent"], result["skills"], result["task"], result["sample"]) for result in results}
        chunk_size = min(_MAX_CHUNK_TREES, _CHUNK_TREES_PER_SLOT * self.config.rollout.concurrency)
        for condition in conditions:
            for _, scope_tasks in itertools.groupby(indexed_tasks, get_scope):
                trials = (
                    _Trial(task_index, sample_index, task)
                    for task_index, task in scope_tasks
                    for sample_index in range(self.config.eval.samples)
                    if (*condition, task_index, sample_index) not in completed
                )
                for chunk in itertools.batched(trials, chunk_size, strict=False):
                    yield condition, list(chunk)

    def _evaluate_chunk(
        self, loaded_agent: LoadedAgent, condition: _Condition, trials: Sequence[_Trial], trees_path: Path
    ) -> list[Result]:
        """Generate a tree for each of `trials`, write the trees to `trees_path`, and return their results."""
        start_time = time.perf_counter()
        generated_trees = self._generate_trees(loaded_agent, condition, trials)
        seconds_per_tree = (time.perf_counter() - start_time) / len(trials)

        results = []
        node_rows = []
        for trial, tree in zip(trials, generated_trees, strict=True):
            trial_columns: trees.NodeRow = {
                "group": trial.task_index,
                "tree": trial.sample_index,
                "condition": f"{condition.agent_kind}, {condition.skills} skills",
            }
            if get_policy_endpoint(self.config).url:  # Its tokens are approximations, not ids of a vocabulary.
                trial_columns["tokens"] = None
            node_rows += [row | trial_columns for row in trees.serialize_tree(trial.task, tree, 0.0)]
            results.append(self._serialize_result(condition, trial, tree, seconds_per_tree))
        trees.write_rows(trees_path, node_rows)
        return results

    def _generate_trees(self, loaded_agent: LoadedAgent, condition: _Condition, trials: Sequence[_Trial]) -> list[Tree]:
        config = self.config
        agent = loaded_agent.agent
        if condition.agent_kind == "single":
            max_steps = config.eval.single_steps or agent.limits.steps
            agent = replace(agent, limits=replace(agent.limits, max_depth=0, steps=max_steps))
        snapshot = loaded_agent.skill_snapshot if condition.skills == "with" else SkillSnapshot()
        requests = [
            RolloutRequest(
                task=trial.task,
                seed=derive_seed(config.seed, "eval", trial.task_index, trial.sample_index),
                temperature=config.eval.temperature,
                snapshot=snapshot,
            )
            for trial in trials
        ]
        with contextlib.closing(RolloutDispatcher(agent, loaded_agent.is_lockstep)) as dispatcher:
            return dispatcher.generate_trees(requests)

    def _serialize_result(self, condition: _Condition, trial: _Trial, tree: Tree, seconds: float) -> Result:
        task = trial.task
        steps = [step for node in tree.nodes for step in node.steps]
        value = tree.nodes[0].value if tree.nodes else None
        return {
            "agent": condition.agent_kind,
            "skills": condition.skills,
            "task": trial.task_index,
            "sample": trial.sample_index,
            "id": task.id,
            "family": task.family,
            "level": task.level,
            "goal": task.goal,
            "value": value,
            "success": tree.success,
            "outage": tree.outage,
            "nodes": len(tree.nodes),
            "depth": tree.depth,
            "steps": len(steps),
            "tokens": sum(len(step.logprobs) for step in steps),
            "seconds": seconds,
            "measures": dict(self.families[task.family].measures(task, value)),
        }
