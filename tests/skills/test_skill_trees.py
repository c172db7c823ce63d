"""Discovery and lenient parsing of Agent Skills: symbolic links, invalid YAML, non-Latin names and duplicates."""

import json
import os

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from skills.cards import NAME_PATTERN, Card
from skills.errors import LibraryError
from skills.formats.agent_skills import write_agent_skills
from skills.formats.common import create_name
from skills.formats.files import read_skills
from skills.formats.front_matter import parse_document
from tests.support import run_cli


def write_skill(directory, front_matter="description: A task.", body="Do it.", encoding="utf-8"):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "SKILL.md").write_text(f"---\n{front_matter}\n---\n{body}\n", encoding)
    return directory


def read_names(path):
    return [card.name for card in read_skills(path).cards]


def test_linked_directories_and_skill_files_are_followed(tmp_path):
    write_skill(tmp_path / "tree/regular")
    (tmp_path / "tree/linked").symlink_to(write_skill(tmp_path / "store/linked"))
    (tmp_path / "tree/pack").symlink_to(write_skill(tmp_path / "pack/deep/nested").parents[1])
    (tmp_path / "tree/stowed").mkdir()
    (tmp_path / "tree/stowed/SKILL.md").symlink_to(write_skill(tmp_path / "dotfiles") / "SKILL.md")
    assert read_names(tmp_path / "tree") == ["linked", "nested", "regular", "stowed"]


def test_directory_with_several_links_is_read_once_under_its_real_name(tmp_path):
    (tmp_path / "alias").symlink_to(write_skill(tmp_path / "deep/real"))
    (tmp_path / "other").mkdir()
    (tmp_path / "other/there").symlink_to(tmp_path / "deep")
    (tmp_path / "deep/back").symlink_to(tmp_path / "other")
    assert read_names(tmp_path) == ["real"]


@pytest.mark.parametrize(
    ("link", "target"),
    [("up", ".."), ("here", "."), ("self", "self"), ("gone", "missing"), ("skill/data", "../../data")],
)
def test_cyclic_broken_or_data_link_is_skipped_with_a_note(tmp_path, link, target):
    write_skill(tmp_path / "tree/skill")
    write_skill(tmp_path / "data/unrelated")
    (tmp_path / "tree" / link).symlink_to(target)
    parsed = read_skills(tmp_path / "tree")
    assert [card.name for card in parsed.cards] == ["skill"]
    assert parsed.notes[0].startswith(f"{tmp_path}/tree/{link} ")


def test_link_to_an_unrelated_external_file_is_rejected(tmp_path):
    (tmp_path / "diary.md").write_text("---\ndescription: Private.\n---\n")
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree/SKILL.md").symlink_to("../diary.md")
    with pytest.raises(LibraryError, match="a link to a file outside"):
        read_skills(tmp_path / "tree")


def test_named_pipe_is_rejected(tmp_path):
    os.mkfifo(tmp_path / "SKILL.md")
    with pytest.raises(LibraryError, match="not a regular file"):
        read_skills(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "Posting to #general or #dev.",
        "#1 cause of bugs",
        "Counting the # of rows",
        "Rule: first: this",
        "Ends with:",
        "[Beta] for tables",
        "[Beta]",
        "{name} templates",
        "**Always** for tables",
        "*really* long",
        "`git` fails",
        "@mentions",
        "!urgent work",
        "&more of it",
        "% signs",
        "> 5 files",
        "- a list",
        '"Hello" or "Hi"',
        "'tis the season",
        "a\ttab",
    ],
)
def test_unquoted_description_is_read_verbatim(text):
    fields = parse_document(f"---\nname: a # comment\ndescription: {text}\n# comment\nlicense: MIT\n---\n").fields
    assert fields == {"name": "a", "description": text, "license": "MIT"}


@pytest.mark.parametrize(
    ("front_matter", "expected"),
    [
        ("description: One.\n  Then: two\n  #3 last", "One. Then: two #3 last"),
        ("description:\n  Steps: one\n  Then: two", "Steps: one Then: two"),
        ("description: One\ntwo", "One two"),
        ("description: One\n\ttwo", "One two"),
        ("description: >\nOne\ntwo", "One two"),
        ("description: |\n  One # a\n  two: b", "One # a\ntwo: b\n"),
        ('description: "One # a" # comment', "One # a"),
        ('description: "Says "hi" twice"', 'Says "hi" twice'),
        ("description: 'It's late'", "It's late"),
        ('description: "Matches \\d+"', "Matches \\d+"),
        ("description:One", "One"),
        ("description：一", "一"),
        ("  name: a\n  description: One #2", "One #2"),
        ('{name: a, description: "One"}', "One"),
    ],
)
def test_wrapped_or_quoted_description_is_read_completely(front_matter, expected):
    assert parse_document(f"---\n{front_matter}\n---\n").fields["description"] == expected


def test_invalid_yaml_value_becomes_text_without_affecting_the_others():
    front_matter = (
        "hint: [file] [mode]\nglobs: *.py\ntags: [a, b]\nmetadata:\n\tnote: a: b\n\tlist: [c]\ndescription: d"
    )
    assert parse_document(f"---\n{front_matter}\n---\n").fields == {
        "hint": "[file] [mode]",
        "globs": "*.py",
        "tags": ["a", "b"],
        "metadata": {"note": "a: b", "list": ["c"]},
        "description": "d",
    }


@given(st.text("ab :#'\"\n-*[é", min_size=1).map(str.strip), st.integers(5, 80))
def test_valid_yaml_round_trips(description, width):
    fields = {"description": description, "license": "MIT"}
    assert parse_document(f"---\n{yaml.safe_dump(fields, width=width, allow_unicode=True)}---\n").fields == fields


@pytest.mark.parametrize(
    ("front_matter", "expected"),
    [("description: A # b", "the text after #"), ("description: A\nUse it: b", "'Use it' is read")],
)
def test_ambiguous_description_produces_a_note(tmp_path, front_matter, expected):
    (note,) = read_skills(write_skill(tmp_path, front_matter)).notes
    assert expected in note


def test_duplicate_description_key_is_rejected(tmp_path):
    with pytest.raises(LibraryError, match="more than one description"):
        read_skills(write_skill(tmp_path, "description: A\nDescription: B"))


def test_utf16_and_utf8_give_the_same_card(tmp_path):
    directories = [write_skill(tmp_path / name / "a", body="Café.", encoding=name) for name in ("utf-8", "utf-16")]
    assert read_skills(directories[0]).cards == read_skills(directories[1]).cards


def test_non_latin_titles_give_distinct_names(tmp_path):
    for title in ("公式", "攻势", "PDF 合并", "PDF 拆分", "Погода", "🚀"):  # The first two are homophones.
        write_skill(tmp_path / title, f"name: {title}\ndescription: A task.")
    names = read_names(tmp_path)
    assert len(set(names)) == 6
    assert sum(name.startswith(("gongshi-", "pdf-", "pogoda-")) for name in names) == 5


def test_latin_directory_name_is_preferred_to_a_non_latin_title(tmp_path):
    assert read_names(write_skill(tmp_path / "weather", "name: Погода\ndescription: A task.")) == ["weather"]


def test_markdown_file_without_a_name_uses_its_stem(tmp_path):
    assert read_names((write_skill(tmp_path) / "SKILL.md").rename(tmp_path / "Sort Rows.md")) == ["sort-rows"]


@given(st.text(min_size=1).filter(lambda title: any(map(str.isalnum, title))))
def test_any_title_gives_a_valid_name(title):
    assert NAME_PATTERN.fullmatch(create_name(title))


def test_bank_accepts_non_latin_titles_and_ids(tmp_path):
    entry = {"skill_id": "один", "title": "Погода", "principle": "b", "when_to_apply": "a"}
    (tmp_path / "bank.json").write_text(json.dumps({"general_skills": [entry]}))
    assert read_names(tmp_path / "bank.json") == [create_name("Погода")]


def test_copies_that_differ_only_in_metadata_are_read_once(tmp_path):
    write_skill(tmp_path / ".first/sort")
    write_skill(tmp_path / ".second/sort", "description: A task.\r\nlicense: MIT")
    parsed = read_skills(tmp_path)
    assert [card.name for card in parsed.cards] == ["sort"]
    assert ".second/sort/SKILL.md is a copy of" in parsed.notes[0]


def test_name_conflict_error_lists_both_paths(tmp_path):
    write_skill(tmp_path / "first/sort")
    write_skill(tmp_path / "second/sort", body="Another way.")
    with pytest.raises(LibraryError, match=r"first/sort/SKILL\.md and .*second/sort/SKILL\.md"):
        read_skills(tmp_path)


def test_edit_to_a_truncated_description_is_imported(tmp_path):
    write_agent_skills([Card("a", "word " * 300 + "end", "Do.", "", "f")], tmp_path / "out")
    file = tmp_path / "out/a/SKILL.md"
    head, _, tail = file.read_text().partition("\nmetadata:")
    file.write_text(f"{head.partition('description:')[0]}description: Edited.\nmetadata:{tail}")
    assert read_skills(file).cards == [Card("a", "Edited.", "Do.", "", "f")]


def test_avoid_key_becomes_the_pitfall_and_unknown_keys_produce_a_note(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"name": "a", "when": "b", "do": "c", "Avoid": "d", "example": "e"}]))
    parsed = read_skills(tmp_path / "a.json")
    assert parsed.cards == [Card("a", "b", "c", "d", "*")]
    assert parsed.notes == ["ignored keys that are not fields of a card: example"]


def test_importing_an_earlier_version_produces_a_note(tmp_path):
    db_option = "--db", f"sqlite:///{tmp_path}/shelf.sqlite"
    for body in ("First.", "Second.", "First."):
        output = run_cli("skills", "import", write_skill(tmp_path / "sort", body=body), *db_option)
    assert "sort: this text is an earlier version" in output


def test_command_output_contains_no_escape_sequences(tmp_path):
    text = "a\x1b]0;title\x07\x9b2J"
    db_option = "--db", f"sqlite:///{tmp_path}/shelf.sqlite"
    (write_skill(tmp_path / text, f"name: a\ndescription: {text}", text) / text).touch()
    commands = [["import", tmp_path / text, "--family", text], ["list"], ["search", "a"], ["show", "a"], ["history"]]
    for command in commands:
        output = run_cli("skills", *command, *db_option)
        assert "title" in output
        assert output.replace("\n", "").isprintable()


def test_error_message_escapes_control_characters(tmp_path):
    write_skill(tmp_path / "\x1b[2J", "name: a")
    with pytest.raises(LibraryError, match=r"\\x1b\[2J/SKILL\.md"):
        read_skills(tmp_path)
