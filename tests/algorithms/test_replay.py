import random
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.algorithms.replay import ReplayBuffer
from tests.support import make_group, make_node, make_tree

SAMPLE_TOKENS = 9


def make_success(task, solution):
    """Return a group whose root has `task` as its first token and `solution` as its last."""
    node = make_node(1.0)
    return make_group(make_tree(replace(node, tokens=(task, *node.tokens[1:-1], solution))))


def make_buffer(solutions, **options):
    buffer = ReplayBuffer(**options)
    buffer.add_successes(make_success(task, solution) for task, solution in enumerate(solutions))
    return buffer


def draw_tokens(buffer, size, seed=0):
    return [sample.tokens.tolist() for sample in buffer.sample_batch(size, random.Random(seed))]


def test_only_full_successes_are_stored():
    buffer = ReplayBuffer()
    buffer.add_successes([make_group(make_tree(0.0), make_tree(0.5), make_tree(None))])
    assert len(buffer) == 0


def test_repeated_success_is_stored_once():
    buffer = ReplayBuffer()
    buffer.add_successes([make_success(1, 2), make_success(1, 2)])
    assert len(buffer) == 1


def test_skills_are_removed_from_the_prompt():
    buffer = ReplayBuffer()
    buffer.add_successes([make_group(make_tree(make_node(1.0, skills=("hint",))))])
    assert draw_tokens(buffer, 1) == [[10, 11, 14, 15, 16, 17, 18]]


def test_reply_that_names_a_skill_is_not_stored():
    buffer = ReplayBuffer()
    buffer.add_successes([make_group(make_tree(make_node(1.0, skills=("hint",), reply="As Hint says")))])
    assert len(buffer) == 0


def test_batch_is_balanced_across_solutions():
    batch = draw_tokens(make_buffer([1] * 90 + [2] * 5 + [3] * 5), 12)
    assert Counter(tokens[-1] for tokens in batch) == {1: 4, 2: 4, 3: 4}


def test_every_sample_of_a_solution_is_replayed_before_any_repeats():
    buffer = make_buffer([1] * 12)
    assert sorted(tokens[0] for seed in range(3) for tokens in draw_tokens(buffer, 4, seed)) == list(range(12))


@given(st.lists(st.integers(0, 5), min_size=1, max_size=40), st.integers(1, 20))
def test_batch_has_distinct_samples_whose_weights_sum_to_one(solutions, size):
    batch = make_buffer(solutions).sample_batch(size, random.Random(0))
    assert len({sample.tokens.tobytes() for sample in batch}) == len(batch) == min(size, len(solutions))
    assert sum(sample.weights.sum() for sample in batch) == pytest.approx(1)


def test_full_buffer_evicts_the_most_common_solution():
    buffer = make_buffer([2] + [1] * 10, max_tokens=3 * SAMPLE_TOKENS)
    assert Counter(tokens[-1] for tokens in draw_tokens(buffer, 20)) == {1: 2, 2: 1}


@pytest.mark.parametrize("solutions", [[], [1, 2, 1, 3, 1, 2, 1]])
def test_loaded_buffer_gives_the_same_batches(tmp_path, solutions):
    buffer = make_buffer(solutions)
    draw_tokens(buffer, 2)
    buffer.save_samples(tmp_path / "replay.npz")
    loaded = ReplayBuffer()
    loaded.load_samples(tmp_path / "replay.npz")
    assert [draw_tokens(loaded, 2, seed) for seed in range(4)] == [draw_tokens(buffer, 2, seed) for seed in range(4)]
