"""Helpers that the tests of several task families share: task files in each format, and short runs."""

import csv
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.agent.cells import cell
from orchestrator.inference.scripted_sampler import ScriptedSampler
from orchestrator.rollout.tree import RolloutRequest
from orchestrator.storage.run_directory import RunDirectory
from tests.support import QUICK_RUN_OVERRIDES, get_test_renderer, make_agent, run_cli

ROWS = [{"question": f'What is {index}, "squared";\nand no more? é', "answer": str(index**2)} for index in range(10)]
"""Their text needs quoting under every CSV delimiter, and is not ASCII."""
SHEET_CELLS = [["Question", "Answer"], *([row["question"], int(row["answer"])] for row in ROWS)]


def encode_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def encode_json_array(rows):
    return json.dumps(rows).encode()


def encode_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue().encode()


def encode_parquet(rows):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), buffer)
    return buffer.getvalue()


def encode_workbook(**cells_by_sheet):
    workbook = openpyxl.Workbook(write_only=True)
    for title, rows in cells_by_sheet.items():
        worksheet = workbook.create_sheet(title)
        for cells in rows:
            worksheet.append(cells)
    buffer = io.BytesIO()
    workbook.save(buffer)
    return buffer.getvalue()


def run_task_cells(sandbox, family, *cells, task=None):
    """Run `cells` in order on `task`, by default the first training task, and return the tree."""
    sampler = ScriptedSampler(lambda messages, rng: cell(cells[len(messages) // 2]), get_test_renderer())
    agent = make_agent(sandbox, family, sampler, steps=len(cells))
    (tree,) = agent.roll_out([RolloutRequest(task or family.train[0], 0)])
    return tree


def assert_tasks_check_passes(*overrides, task_count):
    counts = json.loads(run_cli("tasks", "check", *overrides).splitlines()[-1])
    assert counts == {"tasks": task_count, "reference_passed": task_count, "empty_passed": 0, "wrong_passed": 0}


def train_one_cycle(run_dir, *overrides):
    """Train for one cycle of four trees, and return its metrics."""
    run_cli("train", *QUICK_RUN_OVERRIDES, *overrides, "wandb.mode=disabled", f"run_dir={run_dir}")
    return RunDirectory(run_dir).read_metrics()[1]
