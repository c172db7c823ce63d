"""SFT on the prefix-sharing trainer, against a plain loop over padded batches with transformers' own loss."""

import random

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, get_linear_schedule_with_warmup

from orchestrator.config import Config, WarmStartConfig
from orchestrator.warm_start.sft_steps import _iterate_batches, run_sft_steps
from orchestrator.warm_start.traces import IGNORED_LABEL, SftSample
from tests.support import make_reference_model, make_test_policy


def make_samples(prefix_length):
    """Return samples that share a prefix and fork inside their replies. One has an unlabelled tail, one no label."""
    rng = random.Random(0)
    prefix = [rng.randrange(4, 200) for _ in range(prefix_length)]
    replies = [[5, 6, 7], [5, 6, 8, 9], [5, 6, 7], [10, 11]]
    samples = [SftSample(prefix + reply, [IGNORED_LABEL] * prefix_length + reply) for reply in replies]
    samples.append(SftSample([*prefix, 12, 13], [*[IGNORED_LABEL] * prefix_length, 12, IGNORED_LABEL]))
    samples.append(SftSample([*prefix, 14], [IGNORED_LABEL] * (prefix_length + 1)))
    return samples


def train_reference_model(shape, samples, settings):
    model = make_reference_model(shape)
    optimizer = torch.optim.AdamW(model.parameters(), lr=settings.lr, betas=(0.9, 0.95), weight_decay=0)
    scheduler = get_linear_schedule_with_warmup(optimizer, settings.steps // 20, settings.steps)
    input_ids = pad_sequence([torch.tensor(sample.input_ids) for sample in samples], True)
    labels = pad_sequence([torch.tensor(sample.labels) for sample in samples], True, IGNORED_LABEL)
    for _ in range(settings.steps):
        model(input_ids=input_ids, labels=labels, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return model


@pytest.mark.parametrize(("shape", "prefix_length", "steps"), [("qwen3", 4, 20), ("llama", 140, 3), ("softcap", 4, 3)])
def test_saved_model_matches_a_plain_training_loop(shape, prefix_length, steps, tmp_path):
    samples = make_samples(prefix_length)
    settings = WarmStartConfig(steps=steps, batch=len(samples), lr=1e-3)
    policy = make_test_policy(shape)

    run_sft_steps(policy, samples, Config(warm_start=settings), lambda text: None)
    policy.model.save_pretrained(tmp_path)

    expected_model = train_reference_model(shape, samples, settings)
    saved_model = AutoModelForCausalLM.from_pretrained(
        tmp_path, attn_implementation=expected_model.config._attn_implementation
    )
    input_ids = torch.tensor([samples[0].input_ids])
    torch.testing.assert_close(saved_model(input_ids).logits, expected_model(input_ids).logits, atol=2e-3, rtol=0)


def test_saved_model_has_the_config_and_weight_names_of_the_base_model(tmp_path):
    policy = make_test_policy(lora_rank=2)
    run_sft_steps(policy, make_samples(4), Config(warm_start=WarmStartConfig(steps=1)), lambda text: None)

    policy.model.merge_and_unload().save_pretrained(tmp_path / "trained")
    make_reference_model().save_pretrained(tmp_path / "base")

    assert (tmp_path / "trained/config.json").read_text() == (tmp_path / "base/config.json").read_text()
    _, loading_info = AutoModelForCausalLM.from_pretrained(tmp_path / "trained", output_loading_info=True)
    assert not any(loading_info.values())


def test_each_epoch_is_a_new_permutation_of_all_samples():
    batches = _iterate_batches(range(10), batch_size=4, seed=0)
    first_epoch, second_epoch = ([index for _ in range(3) for index in next(batches)] for _ in range(2))
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(10))
    assert first_epoch != second_epoch
