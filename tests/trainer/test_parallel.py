import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.trainer.parallel import select_rank_samples
from tests.support import get_test_tokenizer, make_reference_model, run_torchrun
from tests.trainer.batches import make_sft_sample


@pytest.mark.slow
def test_two_ranks_match_the_single_rank_gradient_and_resume_exactly(tmp_path):
    make_reference_model().save_pretrained(tmp_path / "model")
    get_test_tokenizer().save_pretrained(tmp_path / "model")

    process = run_torchrun("-m", "tests.trainer.two_ranks", tmp_path)

    errors = json.loads(process.stdout.splitlines()[-1])
    assert len(errors) == 2 * 2 * 2 * 3  # dtypes, parallel modes, LoRA ranks and cases
    for case, error in errors.items():
        if "resumed" in case:
            assert error == 0, case
        else:
            assert error <= (0.1 if "bf16" in case else 1e-4), case


@given(st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=9), max_size=12), st.integers(1, 5))
def test_every_sample_is_assigned_to_exactly_one_rank(sequences, world_size):
    samples = [make_sft_sample(tokens) for tokens in sequences]

    assigned = [sample for rank in range(world_size) for sample in select_rank_samples(samples, rank, world_size)[0]]

    assert sorted(map(id, assigned)) == sorted(map(id, samples))
