import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.agent.cells import cell
from orchestrator.agent.replies import ReplyParser, StatedAnswer

PARSER = ReplyParser()
DRAFT_CELL = "```python\ndraft\n```\n"
PROSE = st.text(st.characters(exclude_characters="`<[|"), max_size=40)
CODE = st.sampled_from(
    [
        "x = 1",
        "print('it''s')  # don't",
        'print("<python>")',
        'print("</python>")',
        'print("<think>", "</think>")',
        'text = """\n```python\nx\n```\n"""',
        "def f():\n    return '```'",
    ]
)
WRAPPERS = st.sampled_from(
    [
        "<python>\n{}\n</python>",
        "```python\n{}\n```",
        "```py\r\n{}\r\n```",
        "````Python\n{}\n````",
        "<python>\n```python\n{}\n```",
        "<python>\n```\n{}\n```",
        "```python\n<python>\n{}\n</python>",
    ]
)
REASONING = st.sampled_from(
    [
        "",
        "<think>```python\nfinish('draft')\n```</think>",
        "<think>I need <python> and </python>. Answer: 1</think>\n",
        "[THINK]<python>finish(0)</python>[/THINK]",
        "<|channel|>analysis<|message|><python>finish(0)</python>assistant<|channel|>final<|message|>",
    ]
)


@given(REASONING, PROSE, WRAPPERS, CODE, PROSE)
def test_action_is_the_first_cell_outside_reasoning(reasoning, before, wrapper, code, after):
    reply = f"{reasoning}{before}\n{wrapper.format(code)}\n{after}{cell('other')}"
    assert PARSER.parse_action(reply).code == code


@given(REASONING, WRAPPERS, CODE.filter(lambda code: "```" not in code))
def test_cell_is_closed_only_at_its_last_character(reasoning, wrapper, code):
    reply = reasoning + wrapper.format(code)
    lengths = [length for length in range(len(reply) + 1) if PARSER.find_closed_cell(reply[:length])]
    assert lengths == [len(reply)]


@given(st.text("`<>/'\"#\n\\ python{}Aboxed:swrthik", max_size=60), st.booleans())
def test_parse_action_accepts_arbitrary_text(text, truncated):
    action = PARSER.parse_action(text, truncated)
    assert action is None or 0 <= action.start <= len(text)


def test_tag_mentioned_in_prose_opens_no_cell():
    assert PARSER.parse_action("I'll use <python> tags, that's it: <python>finish('a')</python>").code == "finish('a')"


def test_indented_block_is_dedented():
    assert PARSER.parse_action("1. Run:\n   ```python\n   if x:\n       y\n   ```").code == "if x:\n    y"


def test_cell_inside_reasoning_that_the_template_opened_is_no_action():
    assert ReplyParser(starts_in_reasoning=True).parse_action(DRAFT_CELL) is None


@pytest.mark.parametrize("starts_in_reasoning", [True, False])
def test_text_before_an_unmatched_closing_tag_is_reasoning(starts_in_reasoning):
    parser = ReplyParser(starts_in_reasoning=starts_in_reasoning)
    assert parser.parse_action(f"{DRAFT_CELL}</think>{cell('real')}").code == "real"


@pytest.mark.parametrize("reply", ["```python\nprint('''a)\n```", "<python>finish('a)</python>", "```python\nx = 1"])
def test_malformed_cell_is_an_action_unless_the_reply_is_truncated(reply):
    assert PARSER.parse_action(reply).code
    assert PARSER.parse_action(reply, truncated=True) is None


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("So it is $\\boxed{\\frac{1}{2}}$.", "\\frac{1}{2}"),
        ("\\boxed{7}, that is, \\boxed{7}", 7),
        ("First \\boxed{3}.\nAnswer: 4\n", 4),
        ("**Final Answer:** 2.5", 2.5),
        ("**Answer: Rome**", "Rome"),
        ("Answer: **18**.", 18),
        ("Answer: $\\boxed{x}$", "x"),
        ("Answer: 007", "007"),
        ("Answer: 2.50", "2.50"),
        ("Answer: x**2", "x**2"),
    ],
)
def test_stated_answer_is_parsed_from_a_reply_without_a_cell(reply, expected):
    action = PARSER.parse_action(reply)
    assert isinstance(action, StatedAnswer)
    assert (type(action.value), action.value) == (type(expected), expected)


@pytest.mark.parametrize(
    "reply",
    [
        "It is 4.",
        "\\boxed{3} or \\boxed{4}",
        "Answer: 4\nBut I should check.",
        "Answer:",
        "\\boxed{}",
        "<think>Answer: 4",
        "<think>\\boxed{4}</think> Hmm.",
        "```json\n{}\n```",
        "<python>x = 1",
    ],
)
def test_reply_without_a_cell_or_a_unique_answer_has_no_action(reply):
    assert PARSER.parse_action(reply) is None


def test_truncated_reply_has_no_stated_answer():
    assert PARSER.parse_action("Answer: 12", truncated=True) is None


@pytest.mark.parametrize("reply", ["```python\nfinish(1)\n```", "Answer: 1"])
def test_tags_only_parser_ignores_fences_and_stated_answers(reply):
    assert ReplyParser(tags_only=True).parse_action(reply) is None
