"""Refuses a command-line setting that the command would ignore.

Settings that come from a preset or from a stored run are not checked: one experiment serves several commands.
"""

import re
from collections.abc import Sequence

from orchestrator.errors import UsageError

_AGENT = (
    "seed limits sandbox workers rollout.concurrency rollout.instructions rollout.mention_inherit "
    "skills.seed_file skills.per_node skills.prompt_tokens skills.embeddings skills.least_similarity"
)
_LOCAL_MODEL = "model.device model.template_args sampler hardware"
_EVALUATION = (
    "tasks scoring experiment eval.skills eval.agents eval.single_steps eval.samples eval.temperature eval.out"
)
_ENDPOINT = "eval.api.url eval.api.model eval.api.key_variable eval.api.seconds"
_POLICY_ENDPOINT = _ENDPOINT.replace("eval.", "model.")
_SOLVING = "eval.temperature tasks.family tasks.options"
_TEAM = "run_dir seed tasks team limits sandbox model.device model.template_args experiment"
_USED_SETTINGS = {
    "eval": f"{_AGENT} {_LOCAL_MODEL} {_EVALUATION} run_dir model model.name",
    "eval with eval.api.url": f"{_AGENT} {_EVALUATION} {_ENDPOINT}",
    "eval with model.api.url": f"{_AGENT} {_EVALUATION} {_POLICY_ENDPOINT} run_dir model",
    "solve": f"{_AGENT} {_LOCAL_MODEL} {_SOLVING}",
    "solve with model.api.url": f"{_AGENT} {_POLICY_ENDPOINT} {_SOLVING}",
    "tasks check": "seed tasks sandbox experiment",
    "team train": f"{_TEAM} label wandb commit_every keep.checkpoints update.max_grad_norm",
    "team eval": _TEAM,
}
"""A name covers the settings under it, except `model`, which is the config group alone."""
_IGNORED_BY_TRAIN = re.compile(r"team\b|eval\.(?!skills$)|(warm_start\.teacher|model\.api)\.(about|cost)$")
_IGNORED_WITHOUT_WEIGHTS = re.compile(
    r"(warm_start|update|sampler|hardware)\b|model\.(?!device$|api\.(url|model|key_variable|seconds)$)"
    r"|rollout\.(refills|search_\w+|staleness|max_idle)$|proposer\.(lr|least_weights)$"
)
"""`model.device` still applies to local workers."""
_OVERRIDE = re.compile(r"[+~]*([\w.]+)=(.*)", re.DOTALL)


def require_applicable(command: str, overrides: Sequence[str]) -> None:
    """Raise `UsageError` for an override that `command` ignores. `command` is "train" or a key of `_USED_SETTINGS`."""
    settings = [match.groups() for match in map(_OVERRIDE.fullmatch, overrides) if match]
    if command == "train" and any(key == "model.api.url" for key, _ in settings):
        command = "train with model.api.url"
    for key, value in settings:
        is_trivially_true = (key, value) == ("wandb.mode", "disabled")
        if not (is_trivially_true or key.startswith("hydra.") or _is_used(command, key)):
            raise UsageError(f"`r2orch {command}` does not use the setting {key}; remove it")


def _is_used(command: str, key: str) -> bool:
    if command == "train":
        return not _IGNORED_BY_TRAIN.match(key)
    if command == "train with model.api.url":
        return not (_IGNORED_BY_TRAIN.match(key) or _IGNORED_WITHOUT_WEIGHTS.match(key))
    names = _USED_SETTINGS[command].split()
    return key in names or any(key.startswith(f"{name}.") for name in names if name != "model")
