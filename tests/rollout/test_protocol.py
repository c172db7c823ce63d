"""The text protocol of a node: how it handles the replies of real models, and which observations it returns."""

import copy
import sqlite3
from dataclasses import replace

import aiohttp
import pytest

from orchestrator.agent.chat import ChatRenderer
from orchestrator.agent.prompts import Prompts
from orchestrator.config import RolloutConfig
from orchestrator.errors import Outage
from orchestrator.inference.scripted_sampler import ScriptedSampler
from tests.support import (
    ScriptedFamily,
    get_root_outputs,
    get_test_renderer,
    get_test_tokenizer,
    make_agent,
    make_rollout_request,
    run_cells,
)

BASIC_TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>\n{% endfor %}<|assistant|>"
THINKING_TEMPLATE = BASIC_TEMPLATE + "<think>{% if enable_thinking is false %}</think>{% endif %}"
REPLY_WITH_DRAFT = "```python\nfinish(0)\n```" + " more" * 50 + "</think>```python\nfinish(1)\n```"


def build_renderer_and_tokenizer(template, template_args=None, prompts=None, special_tokens=()):
    tokenizer = copy.deepcopy(get_test_tokenizer())
    tokenizer.add_tokens(list(special_tokens), special_tokens=True)
    tokenizer.chat_template = template
    return ChatRenderer(tokenizer, template_args, prompts=prompts or Prompts()), tokenizer


def roll_out_replies(sandbox, *replies, **limits):
    sampler = ScriptedSampler(lambda messages, rng: replies[len(messages) // 2], get_test_renderer())
    default_agent = replace(make_agent(sandbox, sampler=sampler, **limits), config=RolloutConfig(), prompts=Prompts())
    return default_agent.roll_out([make_rollout_request("goal")])[0].nodes[0]


def test_fenced_block_runs_and_gets_a_labelled_output(sandbox):
    root = roll_out_replies(sandbox, "Try:\n```python\nprint(6 * 7)\n```", "Answer: 42")
    assert "Output:\n42" in get_test_renderer().decode(root.tokens)
    assert (root.value, root.success) == (42, 1)


def test_cell_start_marks_a_stated_answer_for_context_distillation(sandbox):
    root = roll_out_replies(sandbox, "Six sevens.\nAnswer: 42")
    assert get_test_renderer().decode(root.tokens[root.steps[0].cell_start :]) == "Answer: 42"


def test_reply_without_an_action_gets_a_format_reminder(sandbox):
    step = roll_out_replies(sandbox, "It is 42.", steps=1).steps[0]
    assert step.raised
    assert "```python\nfinish(answer)\n```" in step.output


def test_truncated_reply_gets_a_truncation_reminder(sandbox):
    assert "cut off" in roll_out_replies(sandbox, "word " * 50, steps=1, reply_tokens=5).steps[0].output


def test_default_system_prompt_has_the_packages_and_an_example(sandbox):
    root = roll_out_replies(sandbox, "Answer: 1")
    prompt = get_test_renderer().decode(root.tokens[: root.steps[0].start])
    assert all(package in prompt for package in sandbox.packages)
    assert "Example" in prompt


def test_thinking_is_disabled_by_default():
    renderer, tokenizer = build_renderer_and_tokenizer(THINKING_TEMPLATE)
    assert tokenizer.decode(renderer.after_goal_tokens).endswith("<think></think>")
    assert not renderer.uses_reasoning


def test_sampling_does_not_stop_at_a_cell_inside_reasoning():
    renderer, _ = build_renderer_and_tokenizer(THINKING_TEMPLATE, {"enable_thinking": True})
    tokens = renderer.encode(REPLY_WITH_DRAFT)
    assert renderer.find_stop_length(tokens) == len(tokens)


def test_reasoning_budget_lets_a_reply_exceed_reply_tokens(sandbox):
    renderer, _ = build_renderer_and_tokenizer(THINKING_TEMPLATE, {"enable_thinking": True})
    sampler = ScriptedSampler(lambda messages, rng: REPLY_WITH_DRAFT, renderer)
    agent = replace(make_agent(sandbox, sampler=sampler, reply_tokens=30), chat=renderer)
    (tree,) = agent.roll_out([make_rollout_request("goal")])
    assert tree.nodes[0].value == 1


def test_reply_continues_past_the_end_of_its_analysis_channel():
    template = BASIC_TEMPLATE.replace("{{ m.content }}", "<|channel|>final<|message|>{{ m.content }}<|stop|>")
    renderer, tokenizer = build_renderer_and_tokenizer(
        template, special_tokens=["<|channel|>", "<|message|>", "<|stop|>"]
    )
    reply = "<|channel|>analysis<|message|><python>a</python><|stop|><|channel|>final<|message|><python>b</python>"
    tokens = tokenizer.encode(reply, add_special_tokens=False)
    assert renderer.find_stop_length(tokens) == len(tokens)
    assert renderer.parser.parse_action(renderer.decode(tokens)).code == "b"


def test_chat_template_receives_the_stored_date():
    renderer, _ = build_renderer_and_tokenizer(
        "{{ strftime_now('%Y') }}" + BASIC_TEMPLATE, prompts=Prompts(template_date="1999-01-02")
    )
    assert renderer.decode(renderer.render_prompt("", [], "goal")[0]).startswith("1999")


def build_failing_family(error):
    def raise_error(*_):
        raise error

    class FailingFamily(ScriptedFamily):
        def start(self, task):
            episode = ScriptedFamily(task.goal)
            episode.tools = {"query": raise_error}
            return episode

    return FailingFamily()


@pytest.mark.parametrize("error", [sqlite3.OperationalError("no such table: x"), KeyError("x"), ZeroDivisionError()])
def test_tool_exception_is_raised_in_the_cell(sandbox, error):
    tree = run_cells(sandbox, "query()", "finish(False)", family=build_failing_family(error))
    assert type(error).__name__ in get_root_outputs(tree)[0]
    assert (tree.outage, tree.success) == (None, 0)


def build_wrapped_error(cause):
    error = RuntimeError("the query failed")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    "error",
    [
        Outage("database", "down"),
        ConnectionResetError(),
        TimeoutError(),
        aiohttp.ServerDisconnectedError(),
        build_wrapped_error(ConnectionRefusedError()),
    ],
)
def test_service_failure_in_a_tool_leaves_the_tree_unscored(sandbox, error):
    assert run_cells(sandbox, "query()", family=build_failing_family(error)).success is None


def test_exception_in_the_score_function_scores_zero(sandbox, monkeypatch):
    monkeypatch.setattr(ScriptedFamily, "score", lambda self, value: value.strip())
    tree = run_cells(sandbox, "finish(None)")
    assert (tree.outage, tree.success) == (None, 0)
    assert "The score function raised AttributeError" in get_root_outputs(tree)[0]


def test_node_cannot_delegate_its_unchanged_goal(sandbox):
    root = roll_out_replies(sandbox, "```python\nawait launch_subagent('goal')\n```", steps=1)
    assert "your own whole goal" in root.steps[0].output


def test_goal_at_the_depth_limit_ends_with_the_depth_limit_note():
    assert Prompts().format_goal("Add.", None, at_depth_limit=True).endswith("you cannot launch a subagent.")


def test_repeated_cell_gets_the_repeat_note(sandbox):
    root = roll_out_replies(sandbox, *["```python\nprint(1)\n```"] * 2, "Answer: 1")
    assert get_test_renderer().decode(root.tokens).count("You ran that same cell before.") == 1
