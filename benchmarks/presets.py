"""Overrides and environment settings that several benchmarks share."""

SMALL_RUN_OVERRIDES = (
    "model=tiny",
    "model.shape.num_hidden_layers=2",
    "model.shape.head_dim=32",
    "tasks=safes",
    "tasks.options.colours=3",
    "tasks.options.words=1",
    "tasks.heldout=6",
    "rollout.groups=4",
    "rollout.trees=4",
    "skills.alpha=0.5",
    "wandb.mode=disabled",
)
"""A run that is small enough to repeat many times."""
SMALL_WARM_START_OVERRIDES = ("warm_start.trees=300", "warm_start.steps=150")
LONG_RUN_OVERRIDES = ("tasks.options.colours=12", "update.lr=1e-5", "skills.alpha=0.05", "wandb.mode=offline")
"""More colours and a low learning rate keep a small run learning, so its late cycles do the work of its early ones."""

CPU_VLLM_PYTHON = ".venv-vllm/bin/python"
"""The Python that `make test-vllm` installs."""
CPU_VLLM_ENVIRONMENT = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
