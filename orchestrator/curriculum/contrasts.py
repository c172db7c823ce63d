"""Compares the arms of training groups: the contrasts for the skill tests, and the Proposer's learnability scores."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from orchestrator.types import Arm, Group, Tree
from proposer.learnability import (
    INITIAL_SUCCESS_PRIOR,
    compute_recursive_learnability,
    compute_variance_learnability,
    update_success_prior,
)
from skills.evidence import Contrast, compute_mean


def compute_contrasts(groups: Sequence[Group]) -> Iterator[Contrast]:
    """Yield a contrast for each candidate that scored trees retrieved, both with it shown and with it hidden."""
    for group in groups:
        for candidate in group.candidates:
            if contrast := _compute_contrast(group, candidate):
                yield contrast


def _compute_contrast(group: Group, candidate: str) -> Contrast | None:
    """Compare the trees that differ only in whether `candidate` was hidden.

    A stratum holds the trees from which the same other skills were hidden. Those with both arms have equal weight.
    """
    trees = [tree for tree in group.trees if candidate in tree.retrieved_skills]
    shown_by_stratum: dict[frozenset[str], list[float]] = defaultdict(list)
    hidden_by_stratum: dict[frozenset[str], list[float]] = defaultdict(list)
    for tree in trees:
        if tree.success is not None:
            successes_by_stratum = hidden_by_stratum if candidate in tree.hidden_skills else shown_by_stratum
            successes_by_stratum[tree.hidden_skills - {candidate}].append(tree.success)
    strata = shown_by_stratum.keys() & hidden_by_stratum.keys()
    if not strata:
        return None
    return Contrast(
        skill_name=candidate,
        launch_cycle=group.launch_cycle,
        task_id=group.task.id,
        shown_success=compute_mean([compute_mean(shown_by_stratum[stratum]) for stratum in strata]),
        hidden_success=compute_mean([compute_mean(hidden_by_stratum[stratum]) for stratum in strata]),
        shown_tree_count=sum(len(shown_by_stratum[stratum]) for stratum in strata),
        hidden_tree_count=sum(len(hidden_by_stratum[stratum]) for stratum in strata),
        other_skill_names=frozenset(name for tree in trees for name in tree.retrieved_skills) - {candidate},
    )


def compute_variance_score(group: Group) -> float:
    """Return the learnability of `group` for `proposer.score=variance`."""
    root_successes = []
    child_successes = []
    for tree in group.trees:
        if tree.success is not None:
            successes = [node.success for node in tree.nodes if node.success is not None]
            root_successes.append(successes[0])
            child_successes += successes[1:]
    return compute_variance_learnability(root_successes, child_successes)


def compute_paper_scores(groups: Sequence[Group], success_priors: dict[str, float]) -> list[float]:
    """Return each group's learnability for `proposer.score=paper`, and update `success_priors`, p₀ by scope."""
    token_counts = [max(1, sum(len(node.tokens) for tree in group.trees for node in tree.nodes)) for group in groups]
    mean_token_count = compute_mean(token_counts)
    scores = []
    for group, token_count in zip(groups, token_counts, strict=True):
        shown_successes = _get_successes(group.trees, Arm.SHOWN)
        hidden_successes = _get_successes(group.trees, Arm.HIDDEN)
        if all(tree.retrieved_skills.isdisjoint(group.candidates) for tree in group.trees):  # The arms did not differ.
            hidden_successes = shown_successes + hidden_successes
            shown_successes = []
        scope_key = f"{group.task.family} {group.task.level}"
        prior = success_priors.get(scope_key, INITIAL_SUCCESS_PRIOR)
        cost = token_count / mean_token_count
        scores.append(compute_recursive_learnability(hidden_successes, shown_successes, prior, cost))
        success_priors[scope_key] = update_success_prior(prior, hidden_successes) if hidden_successes else prior
    return scores


def _get_successes(trees: Sequence[Tree], arm: Arm) -> list[float]:
    """Return the success of each scored tree in `arm`."""
    return [tree.success for tree in trees if tree.arm is arm and tree.success is not None]
