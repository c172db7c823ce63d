"""The HTML report, rendered in a real browser."""

import json
import shutil
import time
from dataclasses import dataclass, field, replace

import pytest
from playwright.sync_api import Page, sync_playwright

from orchestrator.storage import trees
from orchestrator.storage.run_directory import RunDirectory
from orchestrator.types import Arm
from skills import database
from skills.cards import Card, Decision, Reason, State
from skills.library import Library
from tests.support import make_group, make_node, make_tree, run_cli

INJECTED_HTML = "</script><script>window.injected = 1</script><img src=x onerror='window.injected = 1'><!-- \u2028"

pytestmark = pytest.mark.xdist_group("browser")


@dataclass
class OpenedReport:
    page: Page
    url: str
    script_errors: list = field(default_factory=list)
    requested_urls: list = field(default_factory=list)


@pytest.fixture(scope="module")
def chromium_browser():
    executable = shutil.which("chromium") or shutil.which("google-chrome")
    if not executable:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


def write_run_and_report(run_dir, group):
    """Write a run of two cycles with one skill and the trees of `group`, and return the path of its report."""
    run_directory = RunDirectory(run_dir)
    run_directory.write_text("run.json", json.dumps({"format": 1, "id": "id", "settings": {"library.url": None}}))
    run_directory.write_text("config.yaml", INJECTED_HTML)
    for cycle in range(3):
        run_directory.append_metrics({"cycle": cycle, "zero_skill/success": cycle / 2, f"seconds/{INJECTED_HTML}": 1})
    library = Library(database.open_engine(run_directory.default_library_url), "id")
    database.upgrade_schema(library.engine)
    library.resume_run("run")
    card = Card("tip", INJECTED_HTML, INJECTED_HTML, "", "f")
    decisions = [Decision(card, State.TRIAL, Reason.DISTILLED, 1), Decision(card, State.ACTIVE, Reason.HELPS, 2)]
    library.record_cycle(2, decisions, [], None)
    trees.save_groups(run_directory.get_trees_path("train", 1), 1, [group], 0)
    run_cli("report", run_dir)
    return run_dir / "report.html"


def open_report(page, report_path):
    report = OpenedReport(page, report_path.as_uri())
    page.on("pageerror", lambda error: report.script_errors.append(error))
    page.on("request", lambda request: report.requested_urls.append(request.url))
    page.goto(report.url)
    return report


@pytest.fixture(scope="module")
def two_arm_report(chromium_browser, tmp_path_factory):
    """Return a report in which every text contains HTML, with the first tree's root and its child expanded."""
    nodes = [
        replace(make_node(1, path, reply=INJECTED_HTML), goal=INJECTED_HTML, value=INJECTED_HTML) for path in ((), (0,))
    ]
    group = make_group(make_tree(*nodes), make_tree(0), make_tree(0, arm=Arm.HIDDEN), candidate="tip")
    report_path = write_run_and_report(tmp_path_factory.mktemp("report"), group)
    report = open_report(chromium_browser.new_page(), report_path)
    for depth in (0, 1):
        report.page.locator(".shown summary").nth(depth).click()
        report.page.locator(".reply").nth(depth).wait_for()
    return report


def test_arms_are_displayed_side_by_side(two_arm_report):
    shown_box = two_arm_report.page.locator("section.shown").bounding_box()
    hidden_box = two_arm_report.page.locator("section.hidden").bounding_box()
    assert shown_box["y"] == hidden_box["y"]
    assert shown_box["x"] + shown_box["width"] <= hidden_box["x"]


def test_each_set_of_hidden_skills_has_its_own_section(chromium_browser, tmp_path):
    group = make_group(*(make_tree(0, hidden_skills=names) for names in ("ab", "", "b", "b")), candidate="a")
    report = open_report(chromium_browser.new_page(), write_run_and_report(tmp_path, group))
    headings = report.page.locator(".arms h3").all_text_contents()
    assert headings == ["Shown: with a, b", "Hidden: without b", "Hidden: without a, b"]


def test_html_from_a_model_is_displayed_as_text(two_arm_report):
    assert two_arm_report.page.locator(".reply").all_text_contents() == [INJECTED_HTML, INJECTED_HTML]
    assert two_arm_report.page.evaluate("[window.injected, document.images.length]") == [None, 0]


def test_node_summary_shows_reward_and_advantage(two_arm_report):
    assert "R 1  A +1" in two_arm_report.page.locator(".shown summary").first.text_content()


def test_timeline_has_a_segment_for_each_decision(two_arm_report):
    assert two_arm_report.page.locator("#timeline .track b").count() == 2


def test_only_metrics_that_the_run_logged_are_plotted(two_arm_report):
    assert two_arm_report.page.locator("polyline").count() == 1


def test_report_loads_without_script_errors_or_further_requests(two_arm_report):
    assert two_arm_report.script_errors == []
    assert two_arm_report.requested_urls == [two_arm_report.url]


def test_expand_all_renders_a_tree_of_2000_nodes(chromium_browser, tmp_path):
    child_paths = [(index,) for index in range(40)]
    grandchild_paths = [(*path, index) for path in child_paths for index in range(49)]
    paths = sorted([(), *child_paths, *grandchild_paths])
    nodes = [make_node(1, path, raised=[False] * 3, reply="x = 1\n" * 8) for path in paths]
    report_path = write_run_and_report(tmp_path, make_group(make_tree(*nodes)))
    page = chromium_browser.new_page()

    start_time = time.monotonic()
    report = open_report(page, report_path)
    page.get_by_text("Expand all").click()
    page.evaluate("new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)))")
    print(f"opened and expanded in {time.monotonic() - start_time:.2f} s")

    assert page.locator(".node[open]").count() == 2001
    assert report.script_errors == []
    assert report.requested_urls == [report.url]


@pytest.fixture(scope="module")
def large_library_report(chromium_browser, tmp_path_factory):
    """Return the report of a run with 100 tested skills, in which the benefit of `skill-N` ends at N / 100."""
    run_dir = tmp_path_factory.mktemp("large_library")
    report_path = write_run_and_report(run_dir, make_group(make_tree(1)))
    run_directory = RunDirectory(run_dir)
    cards = [Card(f"skill-{index}", "when", "do", "", "f") for index in range(100)]
    library = Library(database.open_engine(run_directory.default_library_url), "id")
    library.record_cycle(3, [Decision(card, State.TRIAL, Reason.DISTILLED, 3) for card in cards], [], None)
    for cycle in range(3, 11):
        benefits = {f"skill/{card.name}/benefit": index * cycle / 1000 for index, card in enumerate(cards)}
        run_directory.append_metrics({"cycle": cycle, "update/sampler_kl": cycle * 1.25e-11, **benefits})
    run_cli("report", run_dir)
    return open_report(chromium_browser.new_page(), report_path)


def test_each_of_100_skills_has_its_own_benefit_curve(large_library_report):
    page = large_library_report.page
    assert page.locator(".sparkline").count() == 100
    assert page.locator(".timeline-row", has_text="skill-73").locator(".benefit").text_content() == "0.73"


def test_labels_of_the_kl_axis_are_not_clipped(large_library_report):
    labels = large_library_report.page.locator("svg[aria-label$=KL] text")
    assert min(labels.evaluate_all("(labels) => labels.map((label) => label.getBBox().x)")) >= 0
