"""The training cycle. The same rollouts train the policy, test a skill and score the Proposer."""

from collections.abc import Mapping

from orchestrator.algorithms.batch import build_batch, has_learning_signal
from orchestrator.reporting.metrics import CycleResult, PhaseTimer
from orchestrator.run.state import Run
from orchestrator.types import Group


def run_training_loop(run: Run) -> None:
    if not run.reporter.metric_rows:  # Cycle 0 only evaluates the initial weights.
        run.commit_cycle(run.evaluator.add_evaluation(CycleResult(0)))

    while not run.stop_conditions.should_stop:
        cycle = run.begin_cycle()
        timer = PhaseTimer()
        skill_benefits = run.outer_loop.lifecycle.compute_benefits()

        with timer("rollout"):
            groups = collect_groups(run, cycle, skill_benefits)
            search = run.inner_loop.self_imitation.collect_successes(groups)
        update_metrics = None
        if run.inner_loop.learner:  # An endpoint has no weights to update.
            with timer("credit"):  # Computes each node's advantage, and from it per-token loss weights.
                samples = build_batch(groups, skill_benefits, run.config.update)
            update_metrics = run.inner_loop.train_and_update_weights(samples, timer)

        result = CycleResult(cycle, groups, update_metrics, timer=timer, search=search)
        with timer("skills"):
            result = run.outer_loop.update_skills_and_proposer(result)
        with timer("evaluation"):
            if cycle % run.config.eval_every == 0 or run.stop_conditions.is_finished:
                result = run.evaluator.add_evaluation(result)
        run.commit_cycle(result)


def collect_groups(run: Run, cycle: int, skill_benefits: Mapping[str, float]) -> list[Group]:
    """Select tasks and roll them out, with dynamic sampling: a group without learning signal is refilled.

    Groups without signal are returned too, since they are evidence about skills and tasks. The groups of
    `max_staleness` further cycles are kept in flight, so each group is trained within that many weight updates.
    """
    dispatcher = run.inner_loop.dispatcher
    missing_count = run.config.rollout.groups
    lookahead_count = missing_count * min(run.inner_loop.max_staleness, run.config.cycles - cycle)
    launched_count = 0
    groups: list[Group] = []
    max_refills = run.config.rollout.refills if run.inner_loop.learner else 0
    for _ in range(1 + max_refills):
        launch_count = max(0, missing_count + lookahead_count - len(dispatcher))
        group_specs = run.outer_loop.planner.plan_groups(cycle, first_index=launched_count, count=launch_count)
        dispatcher.launch_groups(group_specs)
        launched_count += len(group_specs)

        new_groups = dispatcher.collect_groups(missing_count)
        groups += new_groups
        missing_count -= sum(has_learning_signal(group, skill_benefits, run.config.update) for group in new_groups)
        if not missing_count:
            break
    run.progress.rollout_count += sum(len(group.trees) for group in groups)
    return groups
