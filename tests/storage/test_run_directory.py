import pytest

from orchestrator.errors import UsageError
from orchestrator.storage.run_directory import RunDirectory


def test_lock_rejects_a_directory_that_is_in_use(tmp_path):
    run_directory = RunDirectory(tmp_path)
    with run_directory.acquire_lock(), pytest.raises(UsageError, match="another run"), run_directory.acquire_lock():
        pass


def test_lock_rejects_a_directory_with_files_that_a_run_would_overwrite(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    with pytest.raises(UsageError, match="not a run's directory"), RunDirectory(tmp_path).acquire_lock():
        pass
