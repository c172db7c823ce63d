"""`make test-slow`: the full demo, and a pretrained model, which is downloaded."""

import json

import pytest

from tests.support import FIXTURES, read_metric_rows, run_cli_subprocess

pytestmark = pytest.mark.slow


def test_demo_learns_and_absorbs_its_skills(tmp_path):
    run_cli_subprocess("train", "experiment=demo", cwd=tmp_path)
    summary = json.loads(next(tmp_path.glob("runs/*/summary.json")).read_text())
    assert summary["zero_skill_success"]["first"] <= 0.2
    assert summary["zero_skill_success"]["last"] >= 0.8
    assert summary["max_successful_depth"] == 2
    assert summary["skills"]["absorbed"] >= 4


def test_pretrained_model_has_equal_sampler_and_trainer_logprobs(tmp_path):
    process = run_cli_subprocess(
        *("train", "experiment=smollm2_math", f"tasks.path={FIXTURES}/math.jsonl", f"run_dir={tmp_path}"),
        *("rollout.groups=2", "limits.reply_tokens=32", "cycles=1"),
    )
    row = read_metric_rows(tmp_path)[-1]
    assert row["update/sampler_kl"] < 0.01
    assert row["update/unique_tokens"] < row["update/raw_tokens"]
    assert ("update skipped: no signal" in process.stdout) == (row["train/success"] == 0)
