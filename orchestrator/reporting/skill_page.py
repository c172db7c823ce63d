"""Prints the output of `r2orch skills list`, `show` and `history` for a terminal, from their JSON data."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from orchestrator.reporting.tables import print_table
from orchestrator.runtime.terminal_text import sanitize_text
from orchestrator.storage.run_directory import RunDirectory

_MAX_FAILURES = 3
_MAX_FAILURE_CHARS = 300
_MAX_LISTED_SOURCES = 5
_MAX_LIST_TEXT_CHARS = 200
_LABEL_WIDTH = 7
_PROGRESS_BAR_WIDTH = 20


def load_source_failures(report: Mapping[str, Any], db: str) -> list[dict[str, str]]:
    """Return, for a few of a card's source tasks, the step output that shares the most words with the card.

    The result is empty unless `db` is a run directory that still has the trees of the cycle that wrote the card.
    """
    written_cycles = [event["cycle"] for event in report["events"] if event["what"] in ("distilled", "rewritten")]
    if "://" in db or not written_cycles:
        return []
    trees_path = RunDirectory(Path(db).expanduser()).get_trees_path("train", written_cycles[-1])
    if not trees_path.exists():
        return []
    from orchestrator.storage.trees import read_failed_nodes  # This imports pyarrow.

    card_words = set(report["do"].split())
    nodes = read_failed_nodes(trees_path, report["sources"])
    outputs = [(node, step["output"]) for node in nodes for step in node["steps"]]
    outputs.sort(key=lambda pair: len(card_words.intersection(pair[1].split())))
    failures_by_task = {}
    for node, output in outputs:  # The best match of each task comes last, and replaces the others.
        failures_by_task[node["task_id"]] = {
            "task": node["task_id"],
            "goal": node["goal"][:_MAX_FAILURE_CHARS],
            "saw": output[:_MAX_FAILURE_CHARS],
        }
    return list(failures_by_task.values())[:_MAX_FAILURES]


def print_skill_list(skills: Sequence[Mapping[str, Any]]) -> None:
    if not skills:
        print("No skills.")
        return
    rows = [
        {
            "name": skill["name"],
            "state": skill["state"],
            "reason": f"{skill['reason']} (held)" if skill["held"] else skill["reason"],
            "cycle": "next" if skill["pending"] else skill["cycle"],
            "text": f"{skill['when']} {skill['do']}"[:_MAX_LIST_TEXT_CHARS],
        }
        for skill in skills
    ]
    print_table(rows)


def print_skill_report(report: Mapping[str, Any]) -> None:
    _print_status(report)
    _print_card(report)
    if report["evidence"]:
        print("\nSuccess with the skill shown and hidden")
        print_table([_format_evidence(window, summary) for window, summary in report["evidence"].items()])
    if report["tests"]:
        print("\nProgress toward a decision")
        for test in report["tests"]:
            print(_format_test_progress(test))
    if sources := report["sources"]:
        print(f"\nFrom failures on {len(sources)} tasks: {sanitize_text(', '.join(sources[:_MAX_LISTED_SOURCES]))}")
    if report["failures"]:
        print_table(report["failures"])
    if len(report["versions"]) > 1:
        print("\nVersions")
        versions = enumerate(report["versions"], 1)
        print_table([{"version": number, "text": f"{card['when']} {card['do']}"} for number, card in versions])
    print("\nHistory")
    print_events([{key: value for key, value in event.items() if key != "name"} for event in report["events"]])


def print_events(events: Sequence[Mapping[str, Any]]) -> None:
    if events:
        print_table([{**event, "cycle": "next" if event["cycle"] is None else event["cycle"]} for event in events])
    else:
        print("No events.")


def _print_status(report: Mapping[str, Any]) -> None:
    start = "from the run's next cycle" if report["pending"] else f"since cycle {report['cycle']}"
    status = f"{report['name']} is {report['state']} {start}: {report['reason']}"
    if report["held"]:
        status += ", and held"
    print(f"{status}.\n")


def _print_card(report: Mapping[str, Any]) -> None:
    level = f"level {report['level']}" if report["level"] else "every level"
    texts_by_label = {
        "When": report["when"],
        "Do": report["do"],
        "Avoid": report["pitfall"],
        "For": f"family {report['family']}, {level}",
    }
    line_separator = "\n" + " " * _LABEL_WIDTH
    for label, text in texts_by_label.items():
        if text:
            print(label.ljust(_LABEL_WIDTH) + line_separator.join(map(sanitize_text, text.splitlines())))


def _format_evidence(window: str, summary: Mapping[str, float]) -> dict[str, str]:
    return {
        "groups": f"{summary['groups']} {'in all' if window == 'all' else window}",
        "shown": f"{summary['shown']:.2f}",
        "hidden": f"{summary['hidden']:.2f}",
        "benefit (95%)": f"{summary['benefit']:+.2f} ({summary['low']:+.2f} to {summary['high']:+.2f})",
    }


def _format_test_progress(test: Mapping[str, Any]) -> str:
    """Return a progress bar of the test's e-value toward its threshold, on a logarithmic scale."""
    e_value = test["wealth"]
    threshold = test["needs"]
    progress = min(1, max(0, math.log(e_value) / math.log(threshold)))
    bar = ("#" * round(_PROGRESS_BAR_WIDTH * progress)).ljust(_PROGRESS_BAR_WIDTH, ".")
    return f"{test['to']:<9}{bar}  e-value {e_value:.3g} of {threshold:.3g}, after {test['groups']} groups"
