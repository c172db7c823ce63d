"""The models that the curriculum uses: the `llm` Proposer's adapter, the skill writers and the embedding index."""

import random
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from orchestrator.builders.curriculum import build_skill_index, build_skill_writer
from orchestrator.config import Config
from orchestrator.curriculum.frozen_model import FrozenBaseModel
from orchestrator.curriculum.proposer_model import AdapterProposerModel, compute_pairwise_loss
from orchestrator.types import Task
from proposer.llm import LlmProposer, PairSample
from proposer.protocol import Observation
from skills.cards import Card
from skills.extraction import Failure, extract_skills
from skills.lifecycle import SkillLifecycle
from skills.retrieval import SkillSnapshot
from skills.settings import SkillsConfig, WriterConfig
from tests.mock_endpoints import create_completion_body, create_json_response, serve_mock_endpoint
from tests.support import get_test_tokenizer, make_reference_model, make_task_pool

FAILURE = Failure("task", "family", "all", "Forge a nail.", (("craft()", "the forge is cold"),))
WRITER_REPLY = "Name: light the forge\nWhen: forging\nDo: light the forge with charcoal"
LEARNABLE_TASK = 2
LEARNING_RATE = 0.02


class OrderedCatalog:
    """A catalog that always returns the same shortlist."""

    def sample_tasks(self, count, rng):
        return list(range(count))

    def get_scope(self, task_index):
        return "f", "l"

    def get_goal(self, task_index):
        return str(task_index)


def get_no_skills(task_index):
    return ()


def load_base_model(directory):
    return FrozenBaseModel(str(directory), Config(), nullcontext)


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    make_reference_model().save_pretrained(directory)
    get_test_tokenizer().save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def trained_proposer(model_directory):
    """Train an `llm` Proposer for 12 cycles in which only LEARNABLE_TASK is learnable."""
    base_model = load_base_model(model_directory)
    model = AdapterProposerModel(base_model, LEARNING_RATE)
    proposer = LlmProposer(OrderedCatalog(), model)
    prompt = proposer._build_prompt(range(8), get_no_skills)
    initial_replies = base_model.generate_replies(["hello"])
    (initial_probabilities,) = model.compute_probabilities([prompt])
    rng = random.Random(0)
    all_picks = []
    for cycle in range(12):
        picks = proposer.propose_tasks(8, cycle, get_no_skills, rng)
        proposer.add_observations([Observation(task, cycle, (), float(task == LEARNABLE_TASK), 0.5) for task in picks])
        all_picks += picks
    return SimpleNamespace(
        base_model=base_model,
        model=model,
        prompt=prompt,
        picks=all_picks,
        initial_replies=initial_replies,
        initial_probabilities=initial_probabilities,
    )


def test_llm_proposer_picks_two_different_tasks_from_each_shortlist(trained_proposer):
    picks = trained_proposer.picks
    assert all(first != second for first, second in zip(picks[::2], picks[1::2], strict=True))


def test_llm_proposer_training_raises_the_probability_of_the_learnable_task(trained_proposer):
    (probabilities,) = trained_proposer.model.compute_probabilities([trained_proposer.prompt])
    assert probabilities[LEARNABLE_TASK] > 1.3 * trained_proposer.initial_probabilities[LEARNABLE_TASK]


def test_llm_proposer_training_does_not_change_the_writers_replies(trained_proposer):
    assert trained_proposer.base_model.generate_replies(["hello"]) == trained_proposer.initial_replies


def test_llm_proposer_checkpoint_restores_the_probabilities(trained_proposer, model_directory, tmp_path):
    trained_proposer.model.save_checkpoint(tmp_path)
    restored_model = AdapterProposerModel(load_base_model(model_directory), LEARNING_RATE)
    restored_model.load_checkpoint(tmp_path)
    prompts = [trained_proposer.prompt]
    assert restored_model.compute_probabilities(prompts) == trained_proposer.model.compute_probabilities(prompts)


def test_pairwise_loss_with_zero_advantage_equals_the_kl_divergence():
    logits, reference_logits = torch.randn(2, 8, generator=torch.Generator().manual_seed(0))
    expected = kl_divergence(Categorical(logits=logits), Categorical(logits=reference_logits))
    loss = compute_pairwise_loss(logits, reference_logits, PairSample("", 1, 2, advantage=0.0))
    assert loss.item() == pytest.approx(expected.item(), abs=1e-5)


def extract_with_endpoint(status):
    """Extract skills from FAILURE with a mock endpoint that responds with `status`."""
    requests = []

    def handle_request(path, body, headers):
        requests.append(SimpleNamespace(path=path, headers=headers, body=body))
        return create_json_response(status, create_completion_body(WRITER_REPLY))

    with serve_mock_endpoint(handle_request) as url:
        config = Config(skills=SkillsConfig(writer=WriterConfig(url=f"{url}/v1/", model="m")))
        writer = build_skill_writer(config, make_task_pool([Task("", "family", "", "")]), None, None, None, print)
        lifecycle = SkillLifecycle(config.skills)
        refusal_counts = extract_skills([FAILURE], {}, writer, lifecycle, cycle=1)
    return SimpleNamespace(requests=requests, refusal_counts=refusal_counts, skill_names=list(lifecycle.skills))


@pytest.fixture(scope="module")
def endpoint_extraction():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("OPENAI_API_KEY", "not for this server")
        return extract_with_endpoint(status=200)


def test_endpoint_writer_creates_a_card_from_the_reply(endpoint_extraction):
    assert not endpoint_extraction.refusal_counts
    assert endpoint_extraction.skill_names == ["light-the-forge"]


def test_endpoint_writer_sends_the_failure_as_a_chat_completion_request(endpoint_extraction):
    (request,) = endpoint_extraction.requests
    assert request.path == "/v1/chat/completions"
    assert request.body["model"] == "m"
    assert "the forge is cold" in request.body["messages"][0]["content"]


def test_endpoint_writer_does_not_send_the_openai_api_key(endpoint_extraction):
    assert "Authorization" not in endpoint_extraction.requests[0].headers


def test_endpoint_error_is_counted_and_not_raised():
    assert extract_with_endpoint(status=500).refusal_counts == {"writer failed": 1}


@pytest.mark.slow
def test_embedding_index_retrieves_by_meaning_without_shared_keywords():
    units_card = Card("units", "Converting between miles and kilometres.", "x", "", "f")
    tax_card = Card("tax", "Sales tax.", "x", "", "f")
    build_index = build_skill_index(SkillsConfig(embeddings="sentence-transformers/all-MiniLM-L6-v2"))
    snapshot = SkillSnapshot([units_card, tax_card], build_index=build_index)
    assert snapshot.retrieve_cards("How many km is a 26 mi race?", "f", "all") == (units_card,)
    assert snapshot.retrieve_cards("Who painted this fresco?", "f", "all") == ()
