"""Import and export of skills in each file format."""

import json
import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.errors import UsageError
from skills.cards import Card
from skills.errors import LibraryError
from skills.formats.agent_skills import write_agent_skills
from skills.formats.files import read_skills
from skills.formats.skillrl import build_bank, parse_bank
from tests.skills.support import run_skills_command, sqlite_only
from tests.support import get_shared_data_path

SKILL = "---\nname: pdf-forms\ndescription: Filling in PDF forms.\nlicense: MIT\n---\n\n# Steps\n\n---\n\nRead.\n"
BANK = {
    "general_skills": [{"skill_id": "g1", "title": "Look First", "principle": "Look.", "when_to_apply": "Always."}],
    "query_type_skills": {
        "cook": [{"skill_id": "c1", "title": "Look first!", "principle": "Taste.", "when_to_apply": "Soup."}]
    },
    "common_mistakes": [
        {"mistake_id": "e1", "description": "Loops.", "why_it_happens": "No map.", "how_to_avoid": "Map."}
    ],
}
NONCONFORMING_SKILL = (
    f"---\nname: My Skill!\ndescription: Use when: {'long ' * 300}\nversion: 1.0\nmetadata: {{a: [1]}}\n---\n"
    + "word " * 5000
)
FIELD_TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\r"), min_size=1).map(str.strip).filter(bool)
CARDS = st.builds(
    Card,
    name=st.just("no"),  # YAML 1.1 would read this name as a boolean.
    when=FIELD_TEXT,
    do=FIELD_TEXT,
    pitfall=FIELD_TEXT | st.just(""),
    family=st.just("f"),
    level=st.none() | FIELD_TEXT,
    sources=st.just(("a",)),
)


@pytest.fixture(params=["minimal", "alfworld"])
def bank_file(request, tmp_path):
    """Return the path of a SkillRL bank, and its number of skills."""
    if request.param == "alfworld":
        return get_shared_data_path("skills/skillrl-alfworld.json"), 55
    path = tmp_path / "minimal.json"
    path.write_text(json.dumps(BANK))
    return path, 3


def write_skill_directory(directory, text=SKILL):
    directory.mkdir(parents=True)
    (directory / "SKILL.md").write_bytes(text.encode())
    return directory


def assert_follows_agent_skills_specification(root):
    for directory in root.iterdir():
        front_matter = yaml.safe_load((directory / "SKILL.md").read_text().partition("\n---\n")[0])
        assert front_matter["name"] == directory.name
        assert re.fullmatch(r"(?=.{1,64}$)[a-z0-9]+(-[a-z0-9]+)*", directory.name)
        assert 0 < len(front_matter["description"]) <= 1024
        assert all(isinstance(value, str) for value in front_matter["metadata"].values())
        assert front_matter.keys() <= {"name", "description", "license", "compatibility", "metadata", "allowed-tools"}


def test_dry_run_import_creates_no_library(database_url, tmp_path):
    result = run_skills_command(database_url, "import", write_skill_directory(tmp_path / "skill"), "--dry-run")
    assert result == {"added": ["pdf-forms"], "edited": [], "unchanged": [], "notes": [], "dry_run": True}
    with pytest.raises((LibraryError, UsageError), match=r"no (skill )?library"):
        run_skills_command(database_url, "list")
    assert not (tmp_path / "library.sqlite").exists()


def test_reimporting_a_bank_or_any_of_its_exports_changes_nothing(database_url, tmp_path, bank_file):
    bank_path, skill_count = bank_file
    assert len(run_skills_command(database_url, "import", bank_path)["added"]) == skill_count
    skills = run_skills_command(database_url, "list")
    assert len(skills) == skill_count
    export_paths = [tmp_path / name for name in ("agent-skills", "bank.json", "history.jsonl")]
    for path in export_paths:
        run_skills_command(database_url, "export", path)
    assert_follows_agent_skills_specification(tmp_path / "agent-skills")

    for path in (bank_path, *export_paths):
        assert len(run_skills_command(database_url, "import", path)["unchanged"]) == skill_count
    assert run_skills_command(database_url, "list") == skills
    assert len(run_skills_command(database_url, "history")) == skill_count


def test_history_round_trips_through_jsonl(populated_library, database_url, tmp_path):
    run_skills_command(database_url, "edit", "iron", "--do", "Quench it.", "--note", "why")
    populated_library.record_cycle(13, populated_library.apply_requests(13), [], None)
    run_skills_command(database_url, "pin", "oak")
    first_export = tmp_path / "first.jsonl"
    second_export = tmp_path / "second.jsonl"
    shelf_url = f"sqlite:///{tmp_path}/shelf.sqlite"
    run_skills_command(database_url, "export", first_export)
    run_skills_command(shelf_url, "import", first_export)
    run_skills_command(shelf_url, "export", second_export)
    assert first_export.read_text().count("launched") == 10
    assert second_export.read_text() == first_export.read_text()
    assert run_skills_command(shelf_url, "history") == run_skills_command(database_url, "history")


@sqlite_only
def test_import_with_one_invalid_skill_imports_nothing(populated_library, database_url, tmp_path):
    write_skill_directory(tmp_path / "tree/a/pdf-forms")
    write_skill_directory(tmp_path / "tree/z", "no front matter")
    with pytest.raises(LibraryError, match=r"z/SKILL\.md: it does not begin with front matter"):
        run_skills_command(database_url, "import", tmp_path / "tree")
    assert len(run_skills_command(database_url, "list")) == 2


@sqlite_only
def test_import_names_the_files_that_it_ignores(database_url, tmp_path):
    (write_skill_directory(tmp_path / "tree/a/pdf-forms") / "run.py").write_text("raise SystemExit")
    notes = run_skills_command(database_url, "import", tmp_path / "tree")["notes"]
    assert notes == ["pdf-forms: only SKILL.md is read, and not run.py"]


def test_repeated_import_does_not_revert_an_edit(populated_library, database_url, tmp_path):
    directory = write_skill_directory(tmp_path / "pdf-forms")
    run_skills_command(database_url, "import", directory)
    run_skills_command(database_url, "edit", "pdf-forms", "--do", "Edited.")
    assert run_skills_command(database_url, "import", directory)["unchanged"] == ["pdf-forms"]
    assert run_skills_command(database_url, "show", "pdf-forms")["do"] == "Edited."


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + SKILL.replace("\n", "\r\n"),
        SKILL.replace("\n", "\r"),
        SKILL.replace("name: pdf-forms\n", ""),
        SKILL.replace("description: Filling in", "Description: >\n  Filling in\n "),
    ],
    ids=["bom-and-crlf", "cr", "no-name", "folded-description"],
)
def test_formatting_variants_of_a_skill_give_the_same_card(tmp_path, text):
    expected = read_skills(write_skill_directory(tmp_path / "reference")).cards
    assert read_skills(write_skill_directory(tmp_path / "variant/pdf-forms", text)).cards == expected


def test_nonconforming_skill_is_imported_without_truncation(tmp_path):
    (card,) = read_skills(write_skill_directory(tmp_path / "input", NONCONFORMING_SKILL)).cards
    assert (card.name, len(card.when), len(card.do)) == ("my-skill", 1509, 24999)


def test_nonconforming_skill_round_trips_through_a_conforming_export(tmp_path):
    cards = read_skills(write_skill_directory(tmp_path / "input", NONCONFORMING_SKILL)).cards
    write_agent_skills(cards, tmp_path / "output")
    assert_follows_agent_skills_specification(tmp_path / "output")
    assert read_skills(tmp_path / "output").cards == cards


@given(CARDS)
def test_any_card_round_trips_through_each_format_without_history(tmp_path_factory, card):
    directory = tmp_path_factory.mktemp("round-trip") / "output"
    write_agent_skills([card], directory)
    assert read_skills(directory).cards == [card]
    bank = json.loads(json.dumps(build_bank([card])))
    assert parse_bank(bank, source="", family="*").cards == [card]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_card_array_is_normalized_for_encoding_case_and_whitespace(tmp_path, encoding):
    entry = {" Name": "iron ", "WHEN": "Iron.", "do": "Heat.", "pitfall": None, "state": "active"}
    (tmp_path / "seeds").write_text(json.dumps([entry], indent=2), encoding, newline="\r\n")
    assert read_skills(tmp_path / "seeds", "craft").cards == [Card("iron", "Iron.", "Heat.", "", "craft")]


@pytest.mark.parametrize(
    ("file_name", "text", "expected_message"),
    [
        ("a.json", '[{"name": "a", "when": "b"}]', "card 1, do: Field required"),
        ("a.json", '[{"name": "Not A Name", "when": "b", "do": "c"}]', "card 1: `name` must have"),
        ("a.json", '[{"name": "a", "when": "b", "do": "\\u0000"}]', "NUL"),
        ("a.json", '{"general_skills": [1]}', "lists of objects"),
        ("a.json", "name: a", "not JSON"),
        ("a.jsonl", "\n{}", "line 2: versions: Field required"),
        ("a.md", "---\nname: &a [x]\ndescription: *a\n---\nb", "alias"),
        ("a.md", "---\nname: a\n---\nb", "when: Field required"),
    ],
)
def test_invalid_file_error_names_the_location_and_the_cause(tmp_path, file_name, text, expected_message):
    (tmp_path / file_name).write_text(text)
    with pytest.raises(LibraryError, match=expected_message):
        read_skills(tmp_path / file_name)
