"""A user's class that depends on local modules and data files, from evaluation to export."""

import shutil

import pytest

from orchestrator import api
from orchestrator.tasks.class_files import find_class_files
from orchestrator.tasks.gold_parameters import build_gold_placeholders
from tests.mock_endpoints import create_completion_body, serve_mock_endpoint
from tests.support import QUICK_RUN_OVERRIDES, run_cli

SHOP_SOURCE = """
import json
from pathlib import Path

from shop_rules import OFFSET


class Shop:
    def __init__(self, item: str, price: str):
        self.goal, self._price = f"Price of {item}?", int(price)
        self._items = json.loads(Path("items.json").read_text())
        self._note = (Path(__file__).parent / f"notes/{item[0]}.txt").read_text()

    @staticmethod
    def tasks():
        return [{"item": f"a{number}", "price": "1"} for number in range(10)]

    def solution(self):
        return self._price

    def score(self, answer: int):
        return answer == self._price + OFFSET
"""


@pytest.fixture
def project_directory(tmp_path, monkeypatch):
    directory = tmp_path / "project"
    (directory / "notes").mkdir(parents=True)
    files = {"shop.py": SHOP_SOURCE, "shop_rules.py": "OFFSET = 0", "items.json": "[]", "notes/a.txt": ""}
    unrelated_files = {"diary.txt": "private", ".env": "KEY=1"}
    for name, text in (files | unrelated_files).items():
        (directory / name).write_text(text)
    monkeypatch.chdir(directory)
    return directory


def test_class_files_are_those_that_the_source_imports_or_names(project_directory):
    names = [str(path.relative_to(project_directory)) for path in find_class_files(project_directory / "shop.py")]
    assert names == ["items.json", "notes/a.txt", "shop.py", "shop_rules.py"]


@pytest.mark.parametrize("name", ["shop.py", "shop_rules.py", "items.json"])
def test_cached_evaluation_is_invalidated_by_a_change_to_a_class_file(project_directory, name):
    with serve_mock_endpoint(lambda *_: create_completion_body("Answer: 1")) as url:
        overrides = ["tasks.family=shop.py:Shop", f"eval.api.url={url}", "eval.api.model=m"]
        first_directory = api.evaluate(overrides)["folder"]
        assert api.evaluate(overrides)["folder"] == first_directory
        path = project_directory / name
        path.write_text(path.read_text() + "\n")
        assert api.evaluate(overrides)["folder"] != first_directory


def test_exported_agent_solves_a_new_question_without_the_project_or_a_gold_answer(
    project_directory, tmp_path, monkeypatch
):
    run_cli(
        "train", "tasks.family=shop.py:Shop", *QUICK_RUN_OVERRIDES, "cycles=0", "wandb.mode=disabled", "run_dir=run"
    )
    agent_directory = api.export("run", tmp_path / "agent")
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(project_directory)
    solution = api.solve("Price of a new thing?", agent_directory, {"item": "anvil"})
    assert solution.tree.nodes[0].goal == "Price of a new thing?"
    assert solution.tree.nodes[0].steps


def test_parameter_that_a_tool_reads_gets_no_gold_placeholder():
    class Inventory:
        def __init__(self, item_counts: dict, total: int):
            self.goal = "Count."
            self._item_counts, self._total = item_counts, total  # The analysis must pair each target with its value.

        def count_item(self, item):
            return self._item_counts[item]

        def score(self, answer):
            return answer == self._total

    assert build_gold_placeholders(Inventory) == {"total": 0}
