import shutil

import pytest

from orchestrator.errors import UsageError
from orchestrator.overrides.composition import compose_config
from orchestrator.storage.run_directory import RunDirectory
from orchestrator.storage.run_identity import claim_run_directory, get_default_run_path
from tests.support import FIXTURES


def get_default_name(*overrides):
    return get_default_run_path(compose_config(overrides)).name


def claim_directory(run_dir, *overrides):
    return claim_run_directory(RunDirectory(run_dir), compose_config(overrides))


def start_run(run_dir, *overrides):
    """Claim `run_dir` and give it weights, after which its fixed settings may not change. Return the run's id."""
    run_id = claim_directory(run_dir, *overrides)
    RunDirectory(run_dir).warm_start_path.mkdir()
    return run_id


def list_files_with_password(run_dir):
    return [path for path in run_dir.iterdir() if "hunter2" in path.read_text()]


def test_default_directory_ignores_mutable_settings():
    assert get_default_name("cycles=999", "wandb.mode=online") == get_default_name()


@pytest.mark.parametrize("override", ["update.lr=0.1", "limits.reasoning_tokens=7"])
def test_default_directory_depends_on_fixed_settings(override):
    assert get_default_name(override) != get_default_name()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], "demo-default-seed0-635059e3"),
        (
            ["model=smollm2", "tasks=gsm8k", "tasks.mix=[{family:safes}]", "workers.big.model=m"],
            "math-default-seed0-9040488d",
        ),
    ],
)
def test_default_directory_is_that_of_the_first_release(overrides, expected):
    assert get_default_name(*overrides) == expected


def test_moved_task_file_continues_the_run(tmp_path):
    run_id = start_run(tmp_path, "tasks=math", f"tasks.path={FIXTURES}/math.jsonl")
    moved_path = shutil.copy(FIXTURES / "math.jsonl", tmp_path / "moved.jsonl")
    assert claim_directory(tmp_path, "tasks=math", f"tasks.path={moved_path}") == run_id


def test_changed_task_file_is_rejected(tmp_path):
    task_path = shutil.copy(FIXTURES / "math.jsonl", tmp_path / "tasks.jsonl")
    start_run(tmp_path, "tasks=math", f"tasks.path={task_path}")
    task_path.write_text(task_path.read_text().replace("36", "37"))
    with pytest.raises(UsageError, match=r"tasks\.path: was a file with SHA-256 \w+, now a file with"):
        claim_directory(tmp_path, "tasks=math", f"tasks.path={task_path}")


def test_changed_setting_of_a_later_release_is_rejected(tmp_path):
    start_run(tmp_path)
    with pytest.raises(UsageError, match=r"limits\.reasoning_tokens: was not set, now 7"):
        claim_directory(tmp_path, "limits.reasoning_tokens=7")


def test_password_in_a_url_is_not_saved(tmp_path):
    url = "http://me:hunter2@localhost/x"
    claim_directory(
        tmp_path,
        "library.url=postgresql://me:hunter2@localhost/x",
        f"sampler.urls=['{url}']",
        f"skills.writer.url={url}",
        f"+workers.w.url={url}",
    )
    assert not list_files_with_password(tmp_path)


def test_key_in_a_query_string_is_not_saved(tmp_path):
    url = "'http://localhost/v1?api-version=2024-02-15-preview&api_key=hunter2&k=hunter2hunter2hunter2'"
    claim_directory(tmp_path, f"skills.writer.url={url}", f"++tasks.options.search_url={url}")
    assert not list_files_with_password(tmp_path)
    assert "api-version=2024-02-15-preview" in (tmp_path / "config.yaml").read_text()
