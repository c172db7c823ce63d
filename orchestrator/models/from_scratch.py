"""Builds a tokenizer and a randomly initialized model, for runs that download no weights."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

_MAX_VOCABULARY_SIZE = 4096
_EOS_TOKEN = "<|end|>"
_ROLE_TOKENS = ["<|system|>", "<|user|>", "<|assistant|>"]
_CHAT_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# A word excludes the adjacent space, so it is the same token in a skill and in code, and the model can copy it.
_PRE_TOKENIZER_PATTERN = r"<python>\n?|\n?</python>|[A-Za-z_]+|\d|(?:(?!\n?</?python>)[^A-Za-z_\d])+"


def train_tokenizer(texts: Iterable[str]) -> PreTrainedTokenizerFast:
    """Return a byte-level BPE tokenizer, which accepts any text, and in which each word of `texts` is one token."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_PRE_TOKENIZER_PATTERN), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=_MAX_VOCABULARY_SIZE,
        special_tokens=[_EOS_TOKEN, *_ROLE_TOKENS],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=_EOS_TOKEN, pad_token=_EOS_TOKEN, chat_template=_CHAT_TEMPLATE
    )


def build_random_model(shape: Mapping[str, Any], tokenizer: PreTrainedTokenizerFast, seed: int) -> PreTrainedModel:
    """Return a model with random weights. `shape` holds the settings of a transformers config, with `model_type`."""
    special_token_ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.eos_token_id)
    vocab_size = max(len(tokenizer), shape.get("vocab_size", 0))
    settings = {**shape, "vocab_size": vocab_size, **special_token_ids}
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings))
