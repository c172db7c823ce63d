import copy
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.agent.cells import cell
from orchestrator.agent.chat import ChatRenderer
from orchestrator.algorithms.batch import build_batch
from orchestrator.config import UpdateConfig
from orchestrator.inference.endpoint_sampler import ApproximateChatRenderer
from orchestrator.inference.sampler import Completion
from tests.support import get_test_renderer, get_test_tokenizer, make_agent, make_group, make_rollout_request

TEMPLATE_THAT_DROPS_REASONING = (
    "{% for m in messages %}<|{{ m.role }}|>"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|end|>\n{% endfor %}<|assistant|>"
)


def build_renderer(template):
    tokenizer = copy.deepcopy(get_test_tokenizer())
    tokenizer.chat_template = template
    return ChatRenderer(tokenizer)


class CharacterSampler:
    """Emits one token for each character, which differs from the tokenizer's own encoding of the reply."""

    def __init__(self):
        self.prompts_and_replies = []

    async def sample_completions(self, requests):
        renderer = get_test_renderer()
        completions = []
        for index, request in enumerate(requests):
            code = "print('hello')" if len(request.messages) == 1 else f"finish({index})"
            text = f"<think>hello   world \t\r\n</think>\n\n {cell(code)}"
            tokens = tuple(token for character in text for token in renderer.encode(character))
            assert tokens != renderer.encode(text)
            self.prompts_and_replies.append((tuple(request.prompt), tokens))
            completions.append(Completion(tokens, (-1.0,) * len(tokens), truncated=False))
        return completions


@pytest.mark.parametrize("template", [get_test_tokenizer().chat_template, TEMPLATE_THAT_DROPS_REASONING, None])
def test_training_samples_hold_the_sampled_tokens_in_their_sampling_context(sandbox, template):
    sampler = CharacterSampler()
    agent = replace(make_agent(sandbox, sampler=sampler), chat=build_renderer(template))
    trees = agent.roll_out([make_rollout_request("go")] * 2)
    samples = build_batch([make_group(*trees)], {}, UpdateConfig())
    assert len(samples) == 2
    for tree_index, sample in enumerate(samples):
        (first_prompt, first_reply), (second_prompt, second_reply) = sampler.prompts_and_replies[tree_index::2]
        assert second_prompt[: len(first_prompt) + len(first_reply)] == first_prompt + first_reply
        assert tuple(sample.tokens) == second_prompt + second_reply
        assert list(sample.targets) == [
            *range(len(first_prompt), len(first_prompt + first_reply)),
            *range(len(second_prompt), len(second_prompt + second_reply)),
        ]


@pytest.mark.parametrize("ends_with_eos", [False, True])
def test_incremental_history_equals_the_rendered_template(ends_with_eos):
    tokenizer = get_test_tokenizer()
    renderer = build_renderer(TEMPLATE_THAT_DROPS_REASONING)
    prompt, _ = renderer.render_prompt("system", ["skill "], "goal")
    reply = renderer.encode("reply")
    if ends_with_eos:
        reply += (tokenizer.eos_token_id,)
    tokens = prompt + reply + renderer.render_observation(reply[-1], "output")
    turns = [("system", "system"), ("user", "skill goal"), ("assistant", "reply"), ("user", "output")]
    messages = [{"role": role, "content": content} for role, content in turns]
    expected = tokenizer.apply_chat_template(messages, chat_template=TEMPLATE_THAT_DROPS_REASONING, tokenize=False)
    assert tokenizer.decode(tokens) == expected


def test_template_without_system_role_gets_the_system_prompt_in_the_first_user_message():
    reject_system_role = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    prompt, _ = build_renderer(reject_system_role + TEMPLATE_THAT_DROPS_REASONING).render_prompt("rules", [], "goal")
    assert get_test_tokenizer().decode(prompt) == "<|user|>rules\n\ngoal<|end|>\n<|assistant|>"


def test_special_token_names_are_encoded_as_text():
    tokens = get_test_renderer().encode("<|end|><|system|>text")
    assert not set(tokens) & set(get_test_tokenizer().added_tokens_decoder)
    assert get_test_renderer().decode(tokens) == "<|end|><|system|>text"


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="<`[")))
def test_reply_is_complete_exactly_at_the_end_of_its_cell(reasoning):
    renderer = get_test_renderer()
    reply = renderer.encode(reasoning) + renderer.encode(cell("x"))
    complete_lengths = [length for length in range(1, len(reply) + 1) if renderer.is_reply_complete(reply[:length])]
    assert complete_lengths == [len(reply)]


@given(st.text(st.characters(codec="ascii", exclude_characters="<`[")))
def test_count_tokens_before_separates_reasoning_from_the_cell(reasoning):
    renderer = get_test_renderer()
    reasoning_tokens = renderer.encode(reasoning)
    reply = reasoning_tokens + renderer.encode(cell("x"))
    assert renderer.count_tokens_before(reply, len(reasoning)) == len(reasoning_tokens)


def test_approximate_renderer_adds_no_template_tokens():
    renderer = ApproximateChatRenderer()
    prompt, skill_span = renderer.render_prompt("syst", ["skill é"], "goal")
    assert renderer.decode(prompt + renderer.render_observation(prompt[-1], "out")) == "systskill égoalout"
    assert skill_span == (1, 3)


def test_approximate_renderer_finds_the_end_of_a_cell():
    renderer = ApproximateChatRenderer()
    reply = renderer.encode(cell("x"))
    assert renderer.find_stop_length(reply + renderer.encode("more")) == len(reply)
