import json
from collections import Counter

import pytest

from orchestrator.config import Config, RolloutConfig, SourceConfig
from orchestrator.curriculum.reply_memory import ReplyMemory
from orchestrator.curriculum.reply_search import ReplySearch
from orchestrator.curriculum.reply_writer import ReplyWriter
from orchestrator.inference.scripted_sampler import ScriptedSampler
from orchestrator.rollout.tree import RolloutRequest
from orchestrator.tasks.classify import Classify
from orchestrator.tasks.pool import TaskPool
from orchestrator.types import Group
from skills.cards import Decision, Reason, State
from skills.extraction import Failure
from skills.lifecycle import SkillLifecycle
from skills.settings import SkillsConfig
from tests.support import get_test_renderer, make_agent, write_jsonl_rows

TOPIC_BY_LABEL = {"aa": "apples", "bb": "boats", "cc": "clouds", "dd": "drums"}
TASK_COUNT = 40
FAILURE = Failure("task", "classify", "all", "goal", ())


class SearchHarness:
    """A search on texts whose topic word determines the label. It records every request that the search makes."""

    def __init__(self, sandbox, directory, **rollout_settings):
        rows = [
            {"text": f"{topic} {index}", "label": label}
            for label, topic in TOPIC_BY_LABEL.items()
            for index in range(TASK_COUNT // len(TOPIC_BY_LABEL))
        ]
        self.family = Classify(SourceConfig(path=write_jsonl_rows(directory / "rows.jsonl", *rows), heldout=0), 0)
        self.sandbox = sandbox
        self.requests = []
        config = Config(rollout=RolloutConfig(**rollout_settings))
        self.memory = ReplyMemory()
        self.search = ReplySearch(config, TaskPool([self.family]), self.memory, self.roll_out)

    def roll_out(self, requests):
        self.requests += requests
        return self.build_agent([]).roll_out(requests)  # Without a script, any sampling would raise.

    def build_agent(self, scripts):
        return make_agent(self.sandbox, self.family, ScriptedSampler(scripts, get_test_renderer()), steps=1)

    def record_policy_replies(self, *replies_by_task):
        groups = []
        for task, replies in zip(self.family.train, replies_by_task, strict=False):
            agent = self.build_agent([lambda messages, rng, reply=reply: reply for reply in replies])
            groups.append(Group(task, None, tuple(agent.roll_out([RolloutRequest(task, 0)] * len(replies)))))
        self.memory.record_groups(groups)

    def run_first_cycle(self, labels=TOPIC_BY_LABEL, task_count=20):
        replies = [f"Answer: {label}" for label in labels]
        self.record_policy_replies(replies, replies)
        return self.search.search_tasks(1, task_count)


@pytest.fixture
def search_harness(sandbox, tmp_path):
    return SearchHarness(sandbox, tmp_path)


@pytest.mark.parametrize(
    ("first_replies", "second_replies", "expected"),
    [
        ("ab", "ba", {"classify"}),
        ("abcd", "abef", {"classify"}),
        ("abcde", "abfgh", set()),
        ("aabb", "ccdd", set()),
        ("aaaa", "aaaa", set()),
    ],
    ids=["all shared", "half shared", "under half", "repeated within a task", "collapsed"],
)
def test_family_shares_replies_if_half_recur_across_tasks(search_harness, first_replies, second_replies, expected):
    replies_by_task = ([f"Answer: {letter}" for letter in letters] for letters in (first_replies, second_replies))
    search_harness.record_policy_replies(*replies_by_task)
    assert search_harness.memory.sharing_families == expected


@pytest.mark.parametrize("reply", ["I wonder.", "Let me think. " * 40 + "\nAnswer: aa"], ids=["unfinished", "long"])
def test_reply_is_not_reusable(search_harness, reply):
    search_harness.record_policy_replies([reply])
    assert search_harness.memory.get_replies("classify") == []


def test_listed_replies_are_the_only_candidates(search_harness):
    search_harness.memory = ReplyMemory([search_harness.family])
    search_harness.record_policy_replies(["Answer: aa", "Answer: bb", "Answer: no such label"])
    texts = [reply.text for reply in search_harness.memory.get_replies("classify")]
    assert texts == [f"Answer: {label}" for label in TOPIC_BY_LABEL]
    assert search_harness.memory.sharing_families == {"classify"}


def test_family_without_shared_replies_is_not_searched(search_harness):
    search_harness.record_policy_replies(["Answer: aa"], ["Answer: bb"])
    assert search_harness.search.search_tasks(1, 20).tree_count == 0


def test_every_searched_task_is_solved_when_the_replies_cover_the_labels(search_harness):
    result = search_harness.run_first_cycle()
    assert len(result.groups) == result.task_count == 20
    assert all(group.trees[0].nodes[0].value == group.task.data for group in result.groups)


def test_failed_attempts_are_counted(search_harness):
    result = search_harness.run_first_cycle()
    assert result.tree_count == len(search_harness.requests) > len(result.groups)


def test_reply_is_tried_once_on_a_task(search_harness):
    search_harness.run_first_cycle(["aa", "bb"])
    search_harness.search.search_tasks(2, 20)
    assert set(Counter((request.task.id, request.first_reply) for request in search_harness.requests).values()) == {1}


def test_reply_of_a_similar_task_is_tried_first(search_harness):
    search_harness.run_first_cycle()
    result = search_harness.search.search_tasks(2, 20)
    assert result.tree_count == len(result.groups) == TASK_COUNT - 20


def test_attempts_are_limited(sandbox, tmp_path):
    harness = SearchHarness(sandbox, tmp_path, search_attempts=2)
    harness.run_first_cycle()
    assert max(Counter(request.task.id for request in harness.requests).values()) == 2


def test_round_without_a_success_ends_the_search(search_harness):
    assert search_harness.run_first_cycle(["w", "x", "y", "z"], task_count=5).tree_count == 5


def test_restored_memory_has_the_same_replies(search_harness):
    search_harness.run_first_cycle(["aa", "bb", "x"])
    restored = ReplyMemory()
    restored.load_replies(json.loads(json.dumps(search_harness.memory.serialize_replies())))
    assert restored.get_replies("classify") == search_harness.memory.get_replies("classify")


def test_card_pairs_a_successful_reply_with_its_distinctive_keyword(search_harness):
    search_harness.run_first_cycle([*TOPIC_BY_LABEL, "never right"], task_count=TASK_COUNT)
    cards = ReplyWriter(search_harness.memory, SkillLifecycle(SkillsConfig())).write_cards([FAILURE])
    expected = {f"Answer: {label}": topic for label, topic in TOPIC_BY_LABEL.items()}
    assert {card.do: card.when.split()[0] for card in cards} == expected


def test_reply_gets_only_one_card(search_harness):
    search_harness.run_first_cycle()
    lifecycle = SkillLifecycle(SkillsConfig())
    writer = ReplyWriter(search_harness.memory, lifecycle)
    for card in writer.write_cards([FAILURE]):
        lifecycle.apply_decision(Decision(card, State.REJECTED, Reason.NEVER_HELPED, 1))
    assert lifecycle.skills
    assert list(writer.write_cards([FAILURE])) == []
