"""The `r2orch skills` commands, on SQLite and PostgreSQL."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator.errors import UsageError
from skills.errors import LibraryError
from skills.evidence import Contrast
from skills.library import Commit, Library
from skills.lifecycle import SkillLifecycle
from skills.settings import SkillsConfig
from tests.skills.support import IRON, create_populated_library, run_skills_command, sqlite_only
from tests.support import run_cli, run_cli_subprocess, run_subprocess


@pytest.fixture(scope="module")
def shared_library_url(tmp_path_factory):
    """Return the URL of a populated SQLite library, which tests must not change."""
    url = f"sqlite:///{tmp_path_factory.mktemp('library')}/library.sqlite"
    create_populated_library(url)
    return url


def get_statuses(database_url):
    skills = run_skills_command(database_url, "list")
    return {skill["name"]: (skill["state"], skill["held"], skill["pending"]) for skill in skills}


def test_list_returns_each_skill_with_its_state(populated_library, database_url):
    assert get_statuses(database_url) == {"iron": ("active", False, False), "oak": ("trial", False, False)}


def test_list_json_has_stable_keys(shared_library_url):
    card_keys = ["name", "when", "do", "pitfall", "family", "level", "sources", "extra"]
    first_skill = run_skills_command(shared_library_url, "list")[0]
    assert list(first_skill) == [*card_keys, "state", "reason", "cycle", "held", "pending"]


@pytest.mark.parametrize(
    "arguments", [["list", "--state", "trial"], ["list", "--family", "wood"], ["search", "carv GRAIN, please"]]
)
def test_filter_selects_only_matching_skills(shared_library_url, arguments):
    assert [skill["name"] for skill in run_skills_command(shared_library_url, *arguments)] == ["oak"]


def test_show_reports_the_e_value_of_the_runs_withdrawal_test(populated_library, database_url):
    contrasts = populated_library.load_contrasts([IRON])
    lifecycle = SkillLifecycle(SkillsConfig(), populated_library.load_decisions(), contrasts)
    e_value = lifecycle.skills["iron"].withdrawal_test.e_value
    report = run_skills_command(database_url, "show", "iron")
    assert report["tests"] == [{"to": "withdraw", "groups": 10, "wealth": e_value, "needs": 20}]


def test_show_reports_both_arms_and_a_confidence_interval(shared_library_url):
    recent = run_skills_command(shared_library_url, "show", "iron")["evidence"]["recent"]
    assert (recent["shown"], recent["hidden"]) == (0.75, 0.75)
    assert recent["low"] < 0 < recent["high"]


def test_show_prints_state_e_value_and_sources_without_escape_sequences(shared_library_url):
    output = run_cli("skills", "show", "iron", "--db", shared_library_url)
    assert "iron is active since cycle 2: helps" in output
    assert re.search(r"withdraw [#.]{20}  e-value [\d.]+ of 20, after 10 groups", output)
    assert "task:1" in output
    assert "\x1b" not in output


def test_manual_changes_are_pending_until_the_run_applies_them(populated_library, database_url):
    run_skills_command(database_url, "withdraw", "iron")
    run_skills_command(database_url, "edit", "iron", "--do", "Quench it.")
    run_skills_command(database_url, "add", "tin", "--when", "Tin.", "--do", "Melt it.", "--pin")
    statuses = get_statuses(database_url)
    assert (statuses["iron"], statuses["tin"]) == (("withdrawn", True, True), ("active", True, True))

    populated_library.record_cycle(13, populated_library.apply_requests(13), [], Commit(13, "c"))
    statuses = get_statuses(database_url)
    assert (statuses["iron"], statuses["tin"]) == (("withdrawn", True, False), ("active", True, False))


def test_history_records_each_manual_change_with_its_version_note_and_actor(populated_library, database_url):
    run_skills_command(database_url, "withdraw", "iron", "--note", "it misleads")
    run_skills_command(database_url, "edit", "iron", "--do", "Quench it.")
    populated_library.record_cycle(13, populated_library.apply_requests(13), [], Commit(13, "c"))
    events = run_skills_command(database_url, "history", "iron")[2:]
    assert [(event["what"], event["version"]) for event in events] == [("withdraw", 1), ("edit", 2), ("withdraw", 2)]
    assert events[0]["note"] == "it misleads"
    assert "@" in events[0]["by"]


@sqlite_only
def test_edit_keeps_the_previous_version(populated_library, database_url):
    run_skills_command(database_url, "edit", "iron", "--do", "Quench it.")
    versions = run_skills_command(database_url, "show", "iron")["versions"]
    assert [version["do"] for version in versions] == [IRON.do, "Quench it."]


def test_groups_in_the_cycle_of_an_edit_test_the_new_card(populated_library, database_url):
    run_skills_command(database_url, "edit", "iron", "--do", "Quench it.")
    decisions = populated_library.load_decisions() + populated_library.apply_requests(13)
    lifecycle = SkillLifecycle(SkillsConfig(), decisions)
    tested_cards = [lifecycle.get_tested_card(Contrast("iron", cycle, "t", 1, 0, 1, 1)) for cycle in (12, 13)]
    assert [card.do for card in tested_cards] == [IRON.do, "Quench it."]


def test_database_with_several_runs_requires_the_run_option(populated_library, database_url):
    Library(populated_library.engine, "other").resume_run("second")
    with pytest.raises(UsageError, match=r"--run: first \(id\), second"):
        run_skills_command(database_url, "list")
    assert run_skills_command(database_url, "list", "--run", "second") == []
    assert len(run_skills_command(database_url, "list", "--run", "first")) == 2


def test_rejected_commands_queue_no_request(populated_library, database_url):
    expected_errors = {
        "pin oak irno": "no skill named 'irno'; did you mean iron",
        "add oak --when a --do b": "already exists",
        "edit oak": "changes nothing",
        "edit oak --do=": "must not be empty",
    }
    for command, message in expected_errors.items():
        with pytest.raises(LibraryError, match=message):
            run_skills_command(database_url, *command.split())
    assert populated_library.apply_requests(13) == []


@sqlite_only
def test_admin_command_does_not_write_to_a_runs_sqlite_file(populated_library, database_url):
    sqlite_path = Path(database_url.removeprefix("sqlite:///"))
    original_bytes = sqlite_path.read_bytes()
    run_skills_command(database_url, "pin", "oak")
    assert sqlite_path.read_bytes() == original_bytes


@sqlite_only
def test_invalid_inbox_file_is_skipped(populated_library, database_url):
    run_skills_command(database_url, "pin", "oak")
    (populated_library.inbox.directory / "invalid.json").write_text("{")
    assert len(populated_library.apply_requests(13)) == 1


@sqlite_only
def test_request_that_is_still_in_the_inbox_after_a_crash_is_applied_once(populated_library, database_url):
    run_skills_command(database_url, "pin", "oak")
    (request_path,) = populated_library.inbox.directory.iterdir()
    request_bytes = request_path.read_bytes()
    populated_library.apply_requests(13)
    request_path.write_bytes(request_bytes)  # The run was killed before it removed the file.
    _, pending_decisions = populated_library.get_history()
    assert len(pending_decisions) == 1
    assert len(populated_library.apply_requests(13)) == 1


@pytest.mark.parametrize(
    ("command", "exit_code"), [("list", 0), ("show nope", 1), ("search nope", 1), ("add Bad --when a --do b", 2)]
)
def test_exit_code_distinguishes_not_found_from_invalid_input(shared_library_url, command, exit_code):
    process = run_cli_subprocess("skills", *command.split(), "--db", shared_library_url, check=False)
    assert process.returncode == exit_code


def test_list_imports_no_heavy_library(shared_library_url):
    arguments = ["-X", "importtime", "-m", "orchestrator", "skills", "list", "--db", shared_library_url]
    import_log = run_subprocess(sys.executable, *arguments).stderr
    assert "sqlalchemy" in import_log
    assert not re.search("torch|hydra|numpy", import_log)


def test_shell_completion_lists_skill_names(shared_library_url):
    environment = os.environ | {
        "_R2ORCH_COMPLETE": "complete_bash",
        "COMP_WORDS": "r2orch skills pin i",
        "COMP_CWORD": "3",
        "R2ORCH_DB": shared_library_url,
    }
    process = subprocess.run(Path(sys.executable).with_name("r2orch"), env=environment, capture_output=True)
    assert process.stdout.split() == [b"iron"]
