"""Counts the cards of a small pretrained writer that pass the guards, on `safes` failures. It downloads SmolLM2."""

import random
from argparse import Namespace
from collections import Counter
from contextlib import nullcontext

from benchmarks import BenchmarkResult
from orchestrator.curriculum.frozen_model import FrozenBaseModel
from orchestrator.overrides.composition import compose_config
from orchestrator.tasks.safes import Safes
from skills.cards import Card
from skills.extraction import Failure
from skills.guards import get_refusal_reason
from skills.writer import ModelWriter

_CARD_COUNT = 20


def _generate_failures(family: Safes) -> list[Failure]:
    """Return one-step failures, each with a guessed code and the output that reveals the correct one."""
    rng = random.Random(0)
    failures = []
    for task in family.train[:_CARD_COUNT]:
        reply = family.script([task.goal], rng)
        output = family.start(task).dial()
        failures.append(Failure(task.id, task.family, task.level, task.goal, steps=((reply, output),)))
    return failures


def run_benchmark(options: Namespace) -> BenchmarkResult:
    config = compose_config(["model=smollm2", "tasks=safes"])
    family = Safes(config.tasks, 0)
    failures = _generate_failures(family)
    writer = ModelWriter(FrozenBaseModel(config.model.name, config, nullcontext).generate_replies, _CARD_COUNT)
    passed_cards: list[Card] = []
    verdict_counts: Counter[str] = Counter()
    for card, failure in zip(writer(failures), failures, strict=True):
        refusal_reason = get_refusal_reason(card, passed_cards, [failure.goal])
        verdict_counts[refusal_reason or "passed"] += 1
        if not refusal_reason:
            passed_cards.append(card)
    codes_by_task_id = {task.id: task.data for task in family.train}
    useful_count = sum(codes_by_task_id[card.sources[0]] in card.text for card in passed_cards)
    rows = [{"verdict": verdict, "cards": count} for verdict, count in verdict_counts.most_common()]
    return rows, {"cards": _CARD_COUNT, "passed": len(passed_cards), "passed_and_name_the_code": useful_count}
