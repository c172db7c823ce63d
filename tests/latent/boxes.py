"""A task whose facts are split among the members of a team, and tiny models that are pretrained to relay them.

The models differ in architecture, hidden size and tokenizer. The `teams` benchmark also uses this module.
"""

import contextlib
import random
import sys
from pathlib import Path
from typing import Any

import torch

from orchestrator.agent.chat import build_chat_renderer
from orchestrator.config import MemberConfig, SourceConfig
from orchestrator.latent.checkpoint import load_team_config
from orchestrator.latent.decoder_state import pad_rows
from orchestrator.latent.evaluation import evaluate_team
from orchestrator.latent.member import Member
from orchestrator.latent.training import train_team
from orchestrator.models.from_scratch import build_random_model, train_tokenizer
from orchestrator.models.policy import Policy
from orchestrator.overrides.composition import compose_config
from orchestrator.reporting.terminal import Terminal
from orchestrator.tasks.generated import GeneratedTasks
from orchestrator.tasks.protocol import Answer, Family, Question
from orchestrator.types import Task

PATTERNS = {
    "sequential": ["planner", "critic", "solver"],
    "mixture": ["mathematician", "programmer", "scientist", "summariser"],
    "distillation": ["expert", "learner"],
    "deliberation": ["reflector", "caller"],
}
"""The member names of each `team=` preset."""
_COMMON_SHAPE = {"num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.08}
MEMBER_SHAPES = (
    {"model_type": "llama", "hidden_size": 48, "intermediate_size": 96, **_COMMON_SHAPE},
    {"model_type": "gpt2", "hidden_size": 56, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, **_COMMON_SHAPE},
    {
        "model_type": "qwen3",
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_key_value_heads": 4,
        "head_dim": 16,
        **_COMMON_SHAPE,
    },
)
HELDOUT_TASK_COUNT = 200

_GOAL = "What is in the box?"
_COLORS = ["red", "green", "blue", "black", "white", "pink", "grey", "brown"]
_ANIMALS = ["fox", "owl", "goat", "frog", "bee", "whale", "cat", "dog"]
_UNKNOWN_FACT = "?"
_MEMBER_NAMES = [name for names in PATTERNS.values() for name in names]

_PRETRAINING_STEPS = 400
_PRETRAINING_BATCH_SIZE = 16
_PRETRAINING_LEARNING_RATE = 3e-3
_FACT_REVEAL_PROBABILITY = 0.4
_IGNORE_INDEX = -100

_TEAM_OVERRIDES = (
    "tasks.family=tests.latent.boxes.Boxes",
    f"tasks.heldout={HELDOUT_TASK_COUNT}",
    "team.latent_steps=4",
    "team.inner_steps=100",
    "team.outer_steps=200",
    "team.batch=16",
    "team.lr=3e-3",
    "team.recompute=false",
    "team.reply_tokens=10",
    "team.message_tokens=10",
    "team.eval_batch=100",
    "wandb.mode=disabled",
)


class Boxes(Family):
    """A box holds a colored animal. The first member's context has the color, and the second member's the animal."""

    name = "boxes"

    def __init__(self, config: SourceConfig, seed: int) -> None:
        self.train = GeneratedTasks(_generate_task, ["all"], 10**6, seed)
        self.heldout = GeneratedTasks(_generate_task, ["all"], config.heldout, 0, "heldout")

    def start(self, task: Task) -> Question:
        expected_answer = " ".join(task.data)
        context = [f"It is {fact}." for fact in task.data]
        return Question(task.goal, lambda answer: float(answer == expected_answer), context=context)

    def reference(self, task: Task) -> Answer:
        return Answer(" ".join(task.data))


def _sample_facts(rng: random.Random) -> list[str]:
    return [rng.choice(_COLORS), rng.choice(_ANIMALS)]


def _generate_task(task_id: str, level: str, rng: random.Random) -> Task:
    return Task(task_id, "boxes", level, _GOAL, _sample_facts(rng))


def pretrain_member(member_index: int, directory: Path) -> None:
    """Train a model of shape `MEMBER_SHAPES[member_index]` on text, and save it as `directory/member_index`.

    It learns to repeat every fact in its prompt or in a message, and to write "?" for a missing fact.
    """
    rng = random.Random(member_index)
    corpus = [*_COLORS, *_ANIMALS, *_MEMBER_NAMES, f"{_GOAL} It From Answer"]
    repeated_texts = rng.sample(corpus, 20) * 2  # These change the merge order, so each model has other token ids.
    tokenizer = train_tokenizer([*corpus, *repeated_texts, ":\n", ": ", "\n\n"])
    model = build_random_model(MEMBER_SHAPES[member_index], tokenizer, member_index)
    policy = Policy(model, model, tokenizer, uses_tree_attention=False)
    member = Member(policy, build_chat_renderer(model, tokenizer, compose_config([]).model), MemberConfig())

    optimizer = torch.optim.AdamW(model.parameters(), _PRETRAINING_LEARNING_RATE)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, _PRETRAINING_LEARNING_RATE, total_steps=_PRETRAINING_STEPS
    )
    for _ in range(_PRETRAINING_STEPS):
        samples = [_generate_pretraining_sample(member, rng) for _ in range(_PRETRAINING_BATCH_SIZE)]
        input_ids = pad_rows([tokens for tokens, _ in samples], "right")
        labels = pad_rows([labels for _, labels in samples], "right")
        output = model(input_ids=input_ids.clamp(min=0), labels=labels.masked_fill(labels < 0, _IGNORE_INDEX))
        output.loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    model.save_pretrained(directory / str(member_index))
    tokenizer.save_pretrained(directory / str(member_index))


def _generate_pretraining_sample(member: Member, rng: random.Random) -> tuple[list[int], list[int]]:
    """Return the tokens and the labels of a prompt, up to three messages, and a reply with all facts in them."""
    facts = _sample_facts(rng)
    fact_sources = [_mask_facts(facts, rng) for _ in range(rng.randint(1, 4))]
    prompt_facts, *messages = fact_sources
    context = "".join(f"It is {fact}.\n" for fact in prompt_facts if fact != _UNKNOWN_FACT)
    prompt = list(member.encode_prompt_prefix(context + _GOAL))
    for message_facts in messages:
        prompt += member.encode_message_header(rng.choice(_MEMBER_NAMES))
        prompt += member.chat.encode(f"Answer: {' '.join(message_facts)}")
    prompt += member.chat.after_goal_tokens

    revealed_facts = {fact for source in fact_sources for fact in source}
    answer_facts = [fact if fact in revealed_facts else _UNKNOWN_FACT for fact in facts]
    reply = list(member.encode_reply(f"Answer: {' '.join(answer_facts)}"))
    return prompt + reply, [_IGNORE_INDEX] * len(prompt) + reply


def _mask_facts(facts: list[str], rng: random.Random) -> list[str]:
    return [fact if rng.random() < _FACT_REVEAL_PROBABILITY else _UNKNOWN_FACT for fact in facts]


def train_and_score_team(pattern: str, rounds: int, directory: Path) -> dict[str, Any]:
    """Train a team of the pretrained members in `directory`, and return its accuracy in each message mode."""
    overrides = [f"run_dir={directory}/{pattern}{rounds}", f"team={pattern}", f"team.rounds={rounds}", *_TEAM_OVERRIDES]
    for index, name in enumerate(PATTERNS[pattern]):
        overrides.append(f"team.members.{name}.model={directory}/{index % len(MEMBER_SHAPES)}")
        overrides.append(f"team.members.{name}.role=''")
    with contextlib.redirect_stdout(sys.stderr):
        run_directory = train_team(compose_config(overrides, "team_training"), Terminal())
    accuracies = {row["talk"]: row["accuracy"] for row in evaluate_team(load_team_config(run_directory.path))}
    return {"pattern": pattern, "rounds": rounds} | accuracies
