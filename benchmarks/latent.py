"""Times latent steps with a KV cache against recomputing the prompt, and a latent team against a text team."""

import asyncio
import itertools
from argparse import Namespace
from pathlib import Path
from statistics import fmean

import torch

from benchmarks import BenchmarkResult
from benchmarks.timing import measure_call
from orchestrator.latent.decoder_state import Chunk, DecoderState
from orchestrator.latent.member import Member
from orchestrator.latent.team import MessageMode, Team, TeamRequest, TeamResponse, open_team
from orchestrator.overrides.composition import compose_config
from orchestrator.runtime.patching import override_attribute
from orchestrator.tasks.rows import read_rows

_MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT_TOKENS = 300
_LATENT_STEPS = 32
_QUESTION_COUNT = 4


def _read_requests(textcraft_path: str | None) -> list[TeamRequest]:
    """Return GSM8K questions from the data directory of `textcraft_path`, or else the tests' math questions."""
    path = Path(textcraft_path or "").parent.parent / "tasks/gsm8k-test.jsonl"
    if not path.exists():
        path = Path(__file__).parents[1] / "tests/fixtures/math.jsonl"
    return [TeamRequest(row["question"]) for _, row in itertools.islice(read_rows(path), _QUESTION_COUNT)]


def _run_uncached_latent_steps(member: Member, inner_link: torch.nn.Module, prompt: torch.Tensor) -> torch.Tensor:
    """Recompute the entire prompt at every step, as the authors' code does."""
    embeddings = prompt
    for _ in range(_LATENT_STEPS + 1):
        output = member.policy.backbone(inputs_embeds=embeddings, use_cache=False)
        next_embedding = inner_link(output.last_hidden_state[:, -1:]).to(embeddings)
        embeddings = torch.cat([embeddings, next_embedding], dim=1)
    return embeddings[:, _PROMPT_TOKENS:]


def _time_latent_steps(team: Team, question: str) -> tuple[float, float]:
    """Return the seconds of the latent steps with a KV cache, and without one."""
    member = team.last_member
    inner_link = team.inner["of_solver"]
    prompt = Chunk.from_tokens(member.policy, [member.chat.encode(question * 50)[:_PROMPT_TOKENS]])

    def run_cached_steps(step_count: int) -> torch.Tensor:
        return member.run_latent_steps(DecoderState(member.policy), prompt, inner_link, step_count)

    run_cached_steps(1)  # Warm up.
    cached = measure_call(lambda: run_cached_steps(_LATENT_STEPS))
    uncached = measure_call(lambda: _run_uncached_latent_steps(member, inner_link, prompt.embeddings))
    return cached.seconds, uncached.seconds


def _generate_answers(team: Team, state: DecoderState, suffix: Chunk, decoded_counts: list[int]) -> list[TeamResponse]:
    return asyncio.run(team.generate_answers(state, suffix, decoded_counts, team.build_sampler(0)))


def _run_latent_team(team: Team, requests: list[TeamRequest]) -> list[TeamResponse]:
    return _generate_answers(team, *team.run_rounds(requests, MessageMode.LATENT))


@torch.no_grad()
def run_benchmark(options: Namespace) -> BenchmarkResult:
    requests = _read_requests(options.tasks)
    with open_team(compose_config([f"team.model={_MODEL_NAME}"], "team_training")) as team:
        cached_seconds, uncached_seconds = _time_latent_steps(team, requests[0].question)

        text_rounds = measure_call(lambda: team.run_rounds(requests, MessageMode.TEXT, team.build_sampler(0)))
        state, suffix, message_token_counts = text_rounds.result
        # The links are untrained, so both teams are forced to the mean length of the text team's unforced answers.
        unforced_answers = _generate_answers(team, state.clone_state(), suffix, [0] * len(requests))
        answer_tokens = round(fmean(answer.decoded_tokens for answer in unforced_answers))
        team.config.reply_tokens = answer_tokens
        with override_attribute(team.last_member.chat, "is_reply_complete", lambda reply: False):
            text_answers = measure_call(lambda: _generate_answers(team, state, suffix, message_token_counts))
            latent_team = measure_call(lambda: _run_latent_team(team, requests))

    text_seconds = text_rounds.seconds + text_answers.seconds
    text_tokens = fmean(message_token_counts) + answer_tokens
    latent_tokens = fmean(answer.decoded_tokens for answer in latent_team.result)
    message_count = len(team.members) * team.config.rounds - 1
    rows = [
        {"": f"{_LATENT_STEPS} steps, prompt recomputed", "seconds": uncached_seconds, "decoded tokens": 0},
        {"": f"{_LATENT_STEPS} steps, with a KV cache", "seconds": cached_seconds, "decoded tokens": 0},
        {"": "three rounds in text", "seconds": text_seconds, "decoded tokens": text_tokens},
        {"": "three latent rounds", "seconds": latent_team.seconds, "decoded tokens": latent_tokens},
    ]
    return rows, {
        "ratio": uncached_seconds / cached_seconds,
        "ratio_to_text_team": text_seconds / latent_team.seconds,
        "fewer_decoded": 1 - latent_tokens / text_tokens,
        "text_message_tokens": fmean(message_token_counts) / message_count,
    }
