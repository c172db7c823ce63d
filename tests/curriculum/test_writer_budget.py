import pytest

from orchestrator.curriculum.writer_budget import MAX_REFUSALS, WriterBudget
from skills.cards import Card, Decision, Reason, State
from skills.lifecycle import SkillLifecycle
from skills.settings import SkillsConfig
from tests.support import FIXTURES, get_test_tokenizer, make_reference_model, read_metric_rows, run_cli


@pytest.mark.parametrize(("reason", "expected"), [(Reason.DISTILLED, True), (Reason.SEEDED, False)])
def test_only_a_written_card_keeps_the_base_model_writing(reason, expected):
    lifecycle = SkillLifecycle(SkillsConfig(), [Decision(Card("a", "b", "c", "", "f"), State.TRIAL, reason, 1)])
    budget = WriterBudget(lifecycle, [{"skills/refused/malformed": MAX_REFUSALS}], print)
    assert budget.allow_base_model() is expected


@pytest.mark.parametrize(("kind", "expected_refusals"), [("auto", [4, 4, 0, 0]), ("base", [4, 4, 4, 4])])
def test_refusals_stop_an_automatic_writer_across_a_resume(tmp_path, kind, expected_refusals):
    make_reference_model().save_pretrained(tmp_path / "model")
    get_test_tokenizer().save_pretrained(tmp_path / "model")
    overrides = (
        f"model.name={tmp_path}/model run_dir={tmp_path}/run tasks=math tasks.path={FIXTURES}/math.jsonl "
        "rollout.groups=4 rollout.trees=2 rollout.refills=0 rollout.instructions=Go limits.steps=1 "
        f"limits.reply_tokens=2 skills.writer.reply_tokens=2 skills.writer.kind={kind} wandb.mode=disabled"
    ).split()
    output = "".join(run_cli("train", *overrides, f"cycles={cycle_count}") for cycle_count in (1, 4))
    rows = read_metric_rows(tmp_path / "run")[1:]
    assert [row.get("skills/refused/malformed", 0) for row in rows] == expected_refusals
    assert output.count("stops writing skills") == (kind == "auto")
