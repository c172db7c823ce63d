import asyncio
import contextlib
import json
import shutil
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from orchestrator import api
from orchestrator.agent.cells import cell
from orchestrator.builders.workers import build_worker_pool
from orchestrator.config import Config, WorkerConfig
from orchestrator.errors import UsageError
from orchestrator.inference.scripted_sampler import ScriptedSampler
from orchestrator.latent.team import MessageMode, TeamRequest, open_team
from orchestrator.models.from_scratch import build_random_model, train_tokenizer
from orchestrator.overrides.composition import compose_config
from orchestrator.reporting.tracking import WandbTracker
from orchestrator.storage.run_directory import RunDirectory
from tests.latent.boxes import PATTERNS, pretrain_member, train_and_score_team
from tests.support import (
    FIXTURES,
    MODEL_SHAPES,
    QUICK_RUN_OVERRIDES,
    get_root_outputs,
    make_agent,
    make_rollout_request,
    run_cli,
    write_jsonl_rows,
)

pytestmark = pytest.mark.xdist_group("latent")

REQUESTS = [TeamRequest("Why?"), TeamRequest("hello world, and a good deal more", ["a", "bb"]), TeamRequest("value")]
SOLUTIONS = ["Answer: 1", "Because.\nAnswer: hello", "2"]
SMALL_TEAM_OVERRIDES = ("team.latent_steps=2", "team.reply_tokens=6", "team.message_tokens=4", "wandb.mode=disabled")
TASK_OVERRIDES = ("tasks=math", f"tasks.path={FIXTURES}/math.jsonl")
TRAINING_OVERRIDES = (*TASK_OVERRIDES, "team.inner_steps=3", "team.outer_steps=3", "team.batch=2")
LAST_STEP = 6
ASK_TEAM_CODE = "finish([ask('team', 'Why?')])"


@pytest.fixture(scope="module")
def models_directory(tmp_path_factory):
    """Save three models with different architectures, widths and tokenizers, in the subdirectories 0, 1 and 2."""
    directory = tmp_path_factory.mktemp("models")
    shapes_and_corpora = [
        (MODEL_SHAPES["qwen3"], "hello Answer"),
        (MODEL_SHAPES["gpt2"] | {"n_embd": 24}, "world"),
        (MODEL_SHAPES["llama"] | {"hidden_size": 40}, "From the value"),
    ]
    for index, (shape, corpus) in enumerate(shapes_and_corpora):
        tokenizer = train_tokenizer([corpus])
        tokenizer.save_pretrained(directory / str(index))
        build_random_model(shape, tokenizer, seed=index).save_pretrained(directory / str(index))
    return directory


def get_team_overrides(models_directory, pattern="sequential"):
    model_overrides = [
        f"team.members.{name}.model={models_directory}/{index % 3}" for index, name in enumerate(PATTERNS[pattern])
    ]
    return [f"team={pattern}", *model_overrides, *SMALL_TEAM_OVERRIDES]


def open_test_team(models_directory, *overrides, pattern="sequential"):
    return open_team(compose_config([*get_team_overrides(models_directory, pattern), *overrides], "team_training"))


def run_team_training(models_directory, run_directory, *overrides, pattern="sequential"):
    """Run `r2orch team train`, and return the path of the final links."""
    team_overrides = get_team_overrides(models_directory, pattern)
    run_cli("team", "train", *team_overrides, *TRAINING_OVERRIDES, *overrides, f"run_dir={run_directory}")
    return RunDirectory(run_directory).get_checkpoint_path(LAST_STEP) / "links.safetensors"


def generate_responses(team, requests, mode, sampler):
    return asyncio.run(team.generate_answers(*team.run_rounds(requests, mode, sampler), sampler))


def embed_tokens(member, token_ids):
    return member.policy.base_model.get_input_embeddings()(torch.tensor(token_ids))


def compute_reference_token_losses(team, request, solution):
    """Return the cross-entropy of each solution token, computed for one request with no padding and no KV cache."""
    names = list(team.members)
    latents = {}
    for name in names * team.config.rounds:
        member = team.members[name]
        question = request.format_for_member(names.index(name), len(names))
        parts = [embed_tokens(member, member.encode_prompt_prefix(question))]
        for sender in member.config.hears:
            if sender in latents:
                parts.append(embed_tokens(member, member.encode_message_header(sender)))
                parts.append(team.outer[f"{sender}_to_{name}"](latents[sender]))
        prompt = torch.cat([*parts, embed_tokens(member, member.chat.after_goal_tokens)])
        inputs = prompt
        for _ in range(team.config.latent_steps + 1):
            last_state = member.policy.backbone(inputs_embeds=inputs[None], use_cache=False).last_hidden_state[0, -1:]
            inputs = torch.cat([inputs, team.inner[f"of_{name}"](last_state)])
        latents[name] = inputs[len(prompt) :]
    reply = member.encode_reply(solution)
    inputs = torch.cat([prompt, embed_tokens(member, reply)])
    logits = member.policy.base_model(inputs_embeds=inputs[None]).logits[0, len(prompt) - 1 : -1]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(reply), reduction="none")


@pytest.mark.parametrize(("pattern", "recompute"), [("sequential", True), ("mixture", False)])
def test_batched_cached_loss_and_gradient_match_the_reference(models_directory, pattern, recompute):
    with open_test_team(models_directory, f"team.recompute={recompute}", "team.rounds=2", pattern=pattern) as team:
        actual_loss = team.compute_outer_loss(REQUESTS, SOLUTIONS)
        token_losses = [
            compute_reference_token_losses(team, request, solution)
            for request, solution in zip(REQUESTS, SOLUTIONS, strict=True)
        ]
        expected_loss = torch.cat(token_losses).mean()
        actual_gradients = torch.autograd.grad(actual_loss, list(team.outer.parameters()))
        expected_gradients = torch.autograd.grad(expected_loss, list(team.outer.parameters()))

    torch.testing.assert_close(actual_loss, expected_loss)
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("mode", [MessageMode.LATENT, MessageMode.TEXT])
def test_batched_responses_equal_unbatched_responses(models_directory, mode):
    with open_test_team(models_directory) as team, torch.no_grad():
        greedy = team.build_sampler(seed=0, temperature=0.0)
        batched = generate_responses(team, REQUESTS, mode, greedy)
        unbatched = [generate_responses(team, [request], mode, greedy)[0] for request in REQUESTS]

    assert batched == unbatched
    assert len({response.text for response in batched}) > 1


def record_messages(models_directory, solutions):
    """Return the messages that the outer links produce for the outer loss, and the loss's gradient for each."""
    messages = []
    with open_test_team(models_directory, "team.recompute=false") as team:
        for link in team.outer.values():
            link.register_forward_hook(lambda link, inputs, output: messages.append(output))
        return messages, torch.autograd.grad(team.compute_outer_loss(REQUESTS, solutions), messages)


@pytest.fixture(scope="module")
def recorded_messages(models_directory):
    return record_messages(models_directory, SOLUTIONS)


def test_every_message_of_every_round_receives_a_gradient(recorded_messages):
    messages, gradients = recorded_messages

    assert len(messages) == 8
    assert all(gradient.any() for gradient in gradients)


def test_messages_do_not_depend_on_the_gold_solution(models_directory, recorded_messages):
    expected_messages, _ = recorded_messages

    messages, _ = record_messages(models_directory, ["something else"] * 3)

    assert all(map(torch.equal, messages, expected_messages, strict=True))


def copy_state_dict(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


@pytest.fixture(scope="module", params=PATTERNS)
def trained_team(request, models_directory, tmp_path_factory):
    """Train a team of each pattern, and record its weights from before the first step."""
    run = SimpleNamespace(directory=tmp_path_factory.mktemp("team"))

    @contextlib.contextmanager
    def open_and_record_team(config):
        with open_team(config) as team:
            run.team = team
            run.initial_links = copy_state_dict(team.links)
            run.initial_models = {name: copy_state_dict(member.policy.model) for name, member in team.members.items()}
            yield team

    with patch("orchestrator.latent.training.open_team", open_and_record_team):
        run.links_path = run_team_training(models_directory, run.directory, "team.rounds=2", pattern=request.param)
    return run


def run_team_evaluation(run_directory, heldout_path, *arguments):
    task_overrides = ("tasks.path=null", f"tasks.heldout_path={heldout_path}")
    return run_cli("team", "eval", f"run_dir={run_directory}", *task_overrides, *arguments)


def test_training_changes_every_link_parameter(trained_team):
    saved_links = load_file(trained_team.links_path)

    assert saved_links.keys() == trained_team.initial_links.keys()
    assert not any(torch.equal(saved_links[name], tensor) for name, tensor in trained_team.initial_links.items())


def test_training_leaves_the_member_models_unchanged(trained_team):
    for name, member in trained_team.team.members.items():
        initial_state = trained_team.initial_models[name]
        assert all(torch.equal(tensor, initial_state[key]) for key, tensor in member.policy.model.state_dict().items())


def test_evaluation_rejects_tasks_that_the_team_was_trained_on(trained_team):
    with pytest.raises(UsageError, match="this team was trained on"):
        run_team_evaluation(trained_team.directory, FIXTURES / "math.jsonl")


def test_evaluation_scores_the_team_and_each_ablation(trained_team, tmp_path):
    tasks = [{"question": f"Double {index * 37}.", "answer": index * 74} for index in range(6)]
    heldout_path = write_jsonl_rows(tmp_path / "unseen.jsonl", *tasks)

    rows = json.loads(run_team_evaluation(trained_team.directory, heldout_path, "--json"))

    assert list(rows[0]) == ["talk", "tasks", "low", "high", "accuracy", "loss", "decoded", "seconds"]
    assert [row["talk"] for row in rows] == list(MessageMode)
    assert len({row["loss"] for row in rows}) == len(MessageMode)
    decoded_tokens = {row["talk"]: row["decoded"] for row in rows}
    assert decoded_tokens[MessageMode.TEXT] > decoded_tokens[MessageMode.LATENT] > 0


@pytest.fixture(scope="module")
def uninterrupted_links(models_directory, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("uninterrupted")
    return run_team_training(models_directory, run_directory, "team.rounds=1", "commit_every=2").read_bytes()


@pytest.mark.parametrize("crash_step", [3, 5])
def test_resumed_training_equals_uninterrupted_training(models_directory, uninterrupted_links, tmp_path, crash_step):
    def crash_at_step(tracker, row):
        if row["cycle"] == crash_step:
            raise ZeroDivisionError

    with patch.object(WandbTracker, "log_metrics", crash_at_step), pytest.raises(ZeroDivisionError):
        run_team_training(models_directory, tmp_path, "team.rounds=1", "commit_every=2")

    links_path = run_team_training(models_directory, tmp_path, "team.rounds=1", "commit_every=2")

    assert links_path.read_bytes() == uninterrupted_links
    assert [row["cycle"] for row in RunDirectory(tmp_path).read_metrics()] == list(range(1, LAST_STEP + 1))


class ScriptedTokenSampler:
    """Emits the tokens of each row's replies in order, and then token 0."""

    def __init__(self, tokenizer, replies_by_row):
        self._rows = [
            iter([token for reply in replies for token in tokenizer.encode(reply)]) for replies in replies_by_row
        ]

    def sample_tokens(self, logits):
        return [next(row, 0) for row in self._rows]


def test_last_member_runs_cells_in_the_sandbox_and_reads_their_output(models_directory):
    replies_by_row = [[cell("x = 6; open('/etc/passwd')"), cell("finish(x * 7)")], ["Answer: 3<|end|>"]]
    with open_test_team(models_directory, "team.reply_tokens=99", pattern="deliberation") as team, torch.no_grad():
        sampler = ScriptedTokenSampler(team.last_member.policy.tokenizer, replies_by_row)
        chat = team.last_member.chat
        with patch.object(chat, "render_observation", wraps=chat.render_observation) as render_observation:
            responses = generate_responses(team, REQUESTS[:2], MessageMode.LATENT, sampler)

    assert [response.text for response in responses] == ["Answer: 42", "Answer: 3"]
    _, cell_output = render_observation.call_args.args
    assert "PermissionError" in cell_output


@pytest.fixture(scope="module")
def team_worker_run(models_directory, tmp_path_factory, sandbox):
    """Train a team on a copy of the models, and call it as a worker with a prompt that is too long and a valid one."""
    directory = tmp_path_factory.mktemp("worker")
    run_team_training(shutil.copytree(models_directory, directory / "models"), directory / "team", "team.rounds=1")
    worker_pool = build_worker_pool(Config(workers={"team": WorkerConfig(team=f"{directory}/team", cost=1)}))
    agent = replace(make_agent(sandbox), worker_pool=worker_pool)
    overflow_tree, valid_tree = agent.roll_out(
        [make_rollout_request("ask('team', 'x' * 5000)"), make_rollout_request(ASK_TEAM_CODE)]
    )
    return SimpleNamespace(directory=directory, overflow_tree=overflow_tree, valid_tree=valid_tree)


def test_team_worker_reports_a_context_overflow_to_the_cell(team_worker_run):
    assert "too long for this team" in get_root_outputs(team_worker_run.overflow_tree)[0]


def test_team_worker_charges_its_cost_to_the_node(team_worker_run):
    assert team_worker_run.valid_tree.nodes[0].cost > 0


def test_exported_agent_includes_its_team_worker(team_worker_run):
    directory = team_worker_run.directory
    worker_overrides = (f"+workers.team.team={directory}/team", "wandb.mode=disabled")
    run_cli("train", *TASK_OVERRIDES, *QUICK_RUN_OVERRIDES, *worker_overrides, f"run_dir={directory}/run")
    api.export(directory / "run", directory / "agent")
    for name in ("models", "team", "run"):
        shutil.rmtree(directory / name)

    with api.Solver(directory / "agent", ["limits.reply_tokens=99"]) as solver:
        agent = solver._loaded_agent.agent
        sampler = ScriptedSampler(lambda messages, rng: cell(ASK_TEAM_CODE), agent.chat)
        solver._loaded_agent = replace(solver._loaded_agent, agent=replace(agent, sampler=sampler))

        assert solver.solve("Ask.").value == team_worker_run.valid_tree.nodes[0].value


@pytest.fixture
def custom_pattern_overrides(models_directory, tmp_path):
    (tmp_path / "team").mkdir()
    (tmp_path / "team/pair.yaml").write_text("members: {a: {hears: [a]}, b: {hears: [a]}}")
    return [f"--config-dir={tmp_path}", "team=pair", f"team.model={models_directory}/0"]


def test_custom_pattern_runs_with_one_copy_of_a_shared_model(custom_pattern_overrides):
    with open_team(compose_config(custom_pattern_overrides, "team_training")) as team:
        assert team.members["a"].policy is team.members["b"].policy
        assert team.compute_outer_loss(REQUESTS, SOLUTIONS).isfinite()


def test_override_appends_a_member(custom_pattern_overrides):
    overrides = [*custom_pattern_overrides, "+team.members.c.hears=[b]", "+team.members.c.role=Check it."]

    members = compose_config(overrides, "team_training").team.members

    assert list(members) == ["a", "b", "c"]
    assert members["c"].role == "Check it."


def test_training_rejects_an_unknown_sender(custom_pattern_overrides):
    with pytest.raises(UsageError, match=r'team\.members\.b\.hears names "c", which is not a member'):
        run_cli("team", "train", *custom_pattern_overrides, "team.members.b.hears=[c]")


@pytest.mark.slow
def test_team_with_split_facts_beats_its_last_member_unless_messages_are_shuffled(tmp_path):
    for member_index in range(3):
        pretrain_member(member_index, tmp_path)

    scores = train_and_score_team("sequential", 1, tmp_path)

    assert scores[MessageMode.LATENT] - 0.3 > scores[MessageMode.ALONE] > scores[MessageMode.SHUFFLED] - 0.1
