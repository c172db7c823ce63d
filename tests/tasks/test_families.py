"""Properties that hold for every task family."""

import pytest

from orchestrator.errors import UsageError
from tests.support import FIXTURES, get_shared_data_path, run_cli
from tests.tasks.support import assert_tasks_check_passes, train_one_cycle

FIXTURE_OVERRIDES = {
    name: [f"tasks={name}", f"tasks.path={FIXTURES / name}.jsonl"]
    for name in ("math", "choice", "qa", "code", "longdoc", "textcraft", "interactive")
}
FIXTURE_OVERRIDES["interactive"].append("tasks.options.make=tests.tasks.corridor.Corridor")
FIXTURE_OVERRIDES["research"] = [
    "tasks=research",
    f"tasks.path={FIXTURES}/qa.jsonl",
    f"tasks.options.corpus={FIXTURES}/corpus.md",
]
TRAINING_OVERRIDES = FIXTURE_OVERRIDES | {
    "generated longdoc": ["tasks=longdoc", "tasks.options.lines=[3,9]", "tasks.heldout=2"]
}


@pytest.mark.parametrize("name", FIXTURE_OVERRIDES)
def test_fixture_passes_tasks_check(name):
    assert_tasks_check_passes(*FIXTURE_OVERRIDES[name], task_count=6)


@pytest.mark.parametrize(
    ("name", "file_name", "row_count"),
    [
        ("math", "gsm8k-test.jsonl", 300),
        ("math", "aime24.jsonl", 30),
        ("math", "math500.jsonl", 200),
        ("choice", "mmlu-stem.jsonl", 202),
        ("qa", "hotpotqa.jsonl", 100),
        ("code", "humaneval.jsonl", 80),
    ],
)
def test_public_dataset_passes_tasks_check(name, file_name, row_count):
    path = get_shared_data_path(f"tasks/{file_name}")
    assert_tasks_check_passes(f"tasks={name}", f"tasks.path={path}", task_count=row_count)


@pytest.mark.parametrize("name", TRAINING_OVERRIDES)
def test_family_completes_an_on_policy_training_cycle(tmp_path, name):
    metrics = train_one_cycle(tmp_path, *TRAINING_OVERRIDES[name])
    assert metrics["train/known"] == metrics["train/trees"] == 4
    assert metrics["update/sampler_kl"] < 1e-6


def test_qa_without_passages_is_rejected_before_the_run_directory_is_created(tmp_path):
    with pytest.raises(UsageError, match="closed_book"):
        run_cli("train", "tasks=qa", f"tasks.path={FIXTURES}/math.jsonl", f"run_dir={tmp_path}/run")
    assert not list(tmp_path.iterdir())
