"""`recipe=replay` on a tiny model that classifies texts by their topic word, from rewards alone."""

import json

import pytest

from orchestrator import api
from orchestrator.errors import UsageError
from tests.crash_injection import read_run_contents
from tests.support import read_metric_rows, run_cli, write_jsonl_rows

pytestmark = pytest.mark.xdist_group("self_imitation")

TOPIC_BY_LABEL = {"red": "apples", "blue": "boats", "grey": "clouds", "pink": "drums"}
CYCLES = 6


@pytest.fixture(scope="module")
def replay_overrides(tmp_path_factory):
    rows = [{"text": f"{n} {topic}", "label": label} for label, topic in TOPIC_BY_LABEL.items() for n in range(60)]
    return [
        "tasks=classify",
        f"tasks.path={write_jsonl_rows(tmp_path_factory.mktemp('rows') / 'rows.jsonl', *rows)}",
        "tasks.heldout=20",
        "recipe=replay",
        "model.shape.num_hidden_layers=1",
        "warm_start.trees=200",
        "warm_start.steps=60",
        "warm_start.batch=8",
        "limits.steps=1",
        "limits.reply_tokens=12",
        "rollout.groups=4",
        "update.replay_batch=8",
        "update.lr=2e-3",
        "wandb.mode=disabled",
    ]


@pytest.fixture(scope="module")
def run_dir(replay_overrides, tmp_path_factory):
    path = tmp_path_factory.mktemp("replay")
    run_cli("train", *replay_overrides, f"run_dir={path}", f"cycles={CYCLES}")
    return path


def test_policy_learns_the_labels_after_a_warm_start_at_chance(run_dir):
    rows = read_metric_rows(run_dir)
    assert rows[0]["zero_skill/success"] < 0.5
    assert rows[-1]["zero_skill/success"] > 0.8


def test_search_attempts_count_as_rollouts(run_dir):
    rows = read_metric_rows(run_dir)[1:]
    expected = sum(row["train/trees"] + row.get("search/trees", 0) for row in rows)
    assert json.loads((run_dir / "summary.json").read_text())["rollouts"] == expected
    assert json.loads(read_run_contents(run_dir)["state"])["progress"]["rollouts"] == expected


def test_search_trees_stay_out_of_the_policy_gradient(run_dir):
    assert max(row["update/sampler_kl"] for row in read_metric_rows(run_dir)[1:]) < 1e-6


def test_tasks_solved_by_search_are_recorded_as_trained(run_dir):
    row = read_metric_rows(run_dir)[1]
    trained = json.loads((run_dir / "taught.jsonl").read_text().splitlines()[-CYCLES])["tasks"]
    assert len(trained) == row["train/trees"] // 8 + row["search/solved"]


def test_resumed_run_equals_an_uninterrupted_run(replay_overrides, run_dir, tmp_path):
    for cycle_count in (2, CYCLES):
        run_cli("train", *replay_overrides, f"run_dir={tmp_path}", f"cycles={cycle_count}")
    assert read_run_contents(tmp_path) == read_run_contents(run_dir)


def test_exported_agent_classifies_without_the_task_file(run_dir, tmp_path):
    assert api.solve("77 clouds", api.export(run_dir, tmp_path / "agent")).value == "grey"


def test_switching_replay_off_on_resume_is_rejected(replay_overrides, run_dir):
    with pytest.raises(UsageError, match=r"update\.replay_steps"):
        run_cli("train", *replay_overrides, f"run_dir={run_dir}", "update.replay_steps=0")


@pytest.mark.parametrize(("kind", "expects_cards"), [("auto", False), ("replies", True)])
def test_cards_are_written_from_replies_only_on_request(replay_overrides, run_dir, tmp_path, kind, expects_cards):
    overrides = f"model=tiny model.name={run_dir}/warm_start warm_start.trees=0 skills.enabled=true cycles=1".split()
    run_cli("train", *replay_overrides, *overrides, f"skills.writer.kind={kind}", f"run_dir={tmp_path}")
    metrics = read_metric_rows(tmp_path)[1]
    assert (metrics["skills/trial"] > 0) == expects_cards
    assert not [key for key in metrics if key.startswith("skills/refused")]


def test_reply_writer_without_self_imitation_is_rejected(replay_overrides, tmp_path):
    with pytest.raises(UsageError, match="needs self-imitation"):
        run_cli(
            "train", *replay_overrides, "skills.writer.kind=replies", "update.replay_steps=0", f"run_dir={tmp_path}"
        )
