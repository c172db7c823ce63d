"""Counts the rollouts until zero-skill success is 0.8, for the default recipe, its baselines and its ablations.

Each of twelve colours of safe has a secret code. The fewer codes are possible, the less a skill adds over guessing.
With 4 or 16 codes, RL without skills reaches the target. The demo has 4,096.
"""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from benchmarks import BenchmarkResult
from benchmarks.learning import (
    TARGET_SUCCESS,
    RunOutcome,
    build_outcome_row,
    compute_median_cost,
    create_warm_starts,
    get_ranking_key,
    train_variants,
)

_BASELINES = {
    "paper": "recipe=paper",
    "rao": "recipe=rao",
    "rao, pass-rate sampler": "recipe=pass_rate",
    "likelihood": "recipe=likelihood update.rehearsals=0",
    "likelihood, rehearsed": "recipe=likelihood",
}
_ABLATIONS = {
    "internalisation": "update.internalisation=0 update.replay_steps=24",
    "rehearsals": "update.rehearsals=0",
    "the policy gradient": "update.credit=none",
    "bayes": "proposer=uniform",
    "aimed groups": "skills.aimed_share=0",
    "withdrawal": "skills.withdraw=false",
    "self-imitation": "update.replay_steps=0",
}
_DEFAULT_LEARNING_RATE = 7e-4
_TUNED_LEARNING_RATES = (3e-4, _DEFAULT_LEARNING_RATE, 1.2e-3)
_LONG_BUDGET = f"rollouts=20000 stop_at={TARGET_SUCCESS}"
_SHORT_BUDGET = f"rollouts=8000 stop_at={TARGET_SUCCESS}"


def _append_overrides(variants: Mapping[str, str], overrides: str) -> dict[str, str]:
    return {name: f"{variant_overrides} {overrides}" for name, variant_overrides in variants.items()}


def _tune_learning_rates(
    recipes: Mapping[str, str], warm_start: str, learning_rates: Sequence[float]
) -> dict[str, tuple[float, RunOutcome]]:
    """Return each recipe's best learning rate from `warm_start`, with the outcome of that run."""
    variants = {
        f"{name} {learning_rate}": f"{overrides} update.lr={learning_rate} {_LONG_BUDGET}"
        for name, overrides in recipes.items()
        for learning_rate in learning_rates
    }
    outcomes = train_variants([warm_start], variants)
    best_runs = {}
    for name in recipes:
        runs = [(learning_rate, outcomes[f"{name} {learning_rate}"][0]) for learning_rate in learning_rates]
        best_runs[name] = min(runs, key=lambda run: get_ranking_key([run[1]]))
    return best_runs


def _compute_speedup(outcomes: Mapping[str, Sequence[RunOutcome]]) -> float:
    baseline_cost = min(compute_median_cost(outcomes[name]) for name in outcomes if name != "default")
    return baseline_cost / compute_median_cost(outcomes["default"])


def _summarize_failures(successes: Sequence[float]) -> dict[str, float]:
    return {"trees": len(successes), "failed": round(1 - fmean(successes or [1]), 2)}


def run_benchmark(options: Namespace) -> BenchmarkResult:
    """With `--only`, compare with the baselines whose names contain it, and skip the ablations."""
    untuned_recipes = {"default": ""} | {name: value for name, value in _BASELINES.items() if options.only in name}
    with create_warm_starts(code_length=1, choice_count=16) as warm_starts:
        tuning_warm_start, *other_warm_starts = warm_starts
        candidate_rates = _TUNED_LEARNING_RATES if options.full else [_DEFAULT_LEARNING_RATE]
        best_runs = _tune_learning_rates(untuned_recipes, tuning_warm_start, candidate_rates)
        learning_rates = {name: learning_rate for name, (learning_rate, _) in best_runs.items()}
        recipes = {name: f"{overrides} update.lr={learning_rates[name]}" for name, overrides in untuned_recipes.items()}
        other_outcomes = train_variants(other_warm_starts, _append_overrides(recipes, _LONG_BUDGET))
        outcomes_by_environment = {
            "16 codes": {name: [outcome, *other_outcomes[name]] for name, (_, outcome) in best_runs.items()}
        }

        ablations = {name: f"{recipes['default']} {overrides}" for name, overrides in _ABLATIONS.items()}
        ablation_outcomes = train_variants(
            warm_starts, {} if options.only else _append_overrides(ablations, _SHORT_BUDGET)
        )
        # These runs continue past the target, so that they have cycles after their withdrawals.
        withdrawal_recipes = {
            name: f"{recipes[name]} rollouts=6000" for name in ("default", "paper") if not options.only
        }
        withdrawal_outcomes = train_variants(warm_starts, withdrawal_recipes)
    for environment, code_length, choice_count in (("4 codes", 1, 4), ("4,096 codes", 3, 16)):
        with create_warm_starts(code_length, choice_count) as warm_starts:
            outcomes_by_environment[environment] = train_variants(
                warm_starts, _append_overrides(recipes, _SHORT_BUDGET)
            )

    rows = [
        build_outcome_row(environment, f"{name}, lr {learning_rates[name]:g}", outcomes[name])
        for environment, outcomes in outcomes_by_environment.items()
        for name in recipes
    ]
    for name, outcomes in ablation_outcomes.items():
        rows.append(build_outcome_row("16 codes", f"default without {name}", outcomes))
    summary: dict[str, Any] = {
        "ratio": _compute_speedup(outcomes_by_environment["16 codes"]),
        "ratio_4_codes": _compute_speedup(outcomes_by_environment["4 codes"]),
        "ratio_4096_codes_at_least": _compute_speedup(outcomes_by_environment["4,096 codes"]),
    }
    for name, outcomes in withdrawal_outcomes.items():
        successes_before = [success for outcome in outcomes for success in outcome.successes_before_withdrawal]
        successes_after = [success for outcome in outcomes for success in outcome.successes_after_withdrawal]
        summary[f"{name}_before_withdrawal"] = _summarize_failures(successes_before)
        summary[f"{name}_after_withdrawal"] = _summarize_failures(successes_after)
    return rows, summary
