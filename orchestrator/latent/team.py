"""Runs a latent team of any pattern, and computes the losses of both training stages.

The rounds receive only the questions, so a gold answer cannot leak into a message.
"""

import contextlib
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, cross_entropy
from torch.utils.checkpoint import checkpoint

from orchestrator.agent.chat import build_chat_renderer
from orchestrator.config import Config, TeamConfig
from orchestrator.errors import UsageError
from orchestrator.latent.decoder_state import PADDING_ID, Chunk, DecoderState, pad_rows
from orchestrator.latent.links import InnerLink, OuterLink
from orchestrator.latent.member import Member, NucleusSampler
from orchestrator.models.policy import Policy, load_frozen_policy
from orchestrator.sandbox.factory import open_sandbox
from orchestrator.sandbox.protocol import Sandbox
from orchestrator.seeds import derive_seed
from orchestrator.storage.prompts import read_format_1_prompts
from orchestrator.types import JsonValue


class MessageMode(StrEnum):
    """How members exchange messages. All but `LATENT` are ablations. The values are stored in `scores.json`."""

    LATENT = "latent team"
    ALONE = "last member alone"
    TEXT = "team in text"
    NO_STEPS = "links, no latent steps"
    SHUFFLED = "messages shuffled"


@dataclass(frozen=True)
class TeamRequest:
    question: str
    context: JsonValue = None
    """The items of a list are distributed round-robin over the members. Any other value is shown to all of them."""

    def format_for_member(self, member_index: int, member_count: int) -> str:
        items = self.context[member_index::member_count] if isinstance(self.context, list) else [self.context]
        lines = [item if isinstance(item, str) else json.dumps(item) for item in items if item is not None]
        return "\n".join([*lines, self.question])


@dataclass(frozen=True)
class TeamResponse:
    text: str
    decoded_tokens: int
    """The tokens that were decoded, in text messages and in the answer."""
    position_count: int
    """The positions that the last member consumed in its last turn."""


class Team:
    def __init__(self, members: Mapping[str, Member], config: Config, sandbox: Sandbox | None = None) -> None:
        self.members = members
        self.config = config.team
        self._limits = config.limits
        self._sandbox = sandbox
        self._last_name = list(members)[-1]
        self.last_member = members[self._last_name]

        # The keys of these modules are stored in `links.safetensors`.
        self.inner = nn.ModuleDict()
        self.outer = nn.ModuleDict()
        gains = {name: member.compute_embedding_rms() for name, member in members.items()}
        with torch.random.fork_rng([]):
            torch.manual_seed(derive_seed(config.seed, "links"))
            for name, member in members.items():
                self.inner[f"of_{name}"] = InnerLink(member.embedding_size, gains[name])
            for name, member in members.items():
                for sender in member.config.hears:
                    sender_size = members[sender].embedding_size
                    self.outer[f"{sender}_to_{name}"] = OuterLink(sender_size, member.embedding_size, gains[name])
        self.links = nn.ModuleDict({"inner": self.inner, "outer": self.outer}).to(self.last_member.policy.device)

    def compute_inner_loss(self, requests: Sequence[TeamRequest], solutions: Sequence[str]) -> Tensor:
        """Return the loss of stage 1: 1 − cos(inner(h_t), embedding of token t + 1), over solutions and members."""
        losses = []
        for name, member in self.members.items():
            with torch.no_grad():
                replies = [member.encode_reply(solution) for solution in solutions]
                targets = Chunk.from_tokens(member.policy, replies, padding_side="right")
                state = self._prefill_requests(name, requests)
                hidden_states = state.compute_hidden_states(member.build_prompt_suffix({}, len(requests)) + targets)
            target_length = targets.mask.shape[1]
            predictions = self.inner[f"of_{name}"](hidden_states[:, -target_length - 1 : -1])
            similarities = cosine_similarity(predictions, targets.embeddings.float(), dim=-1)
            losses.append(1 - similarities[targets.mask].mean())
        return torch.stack(losses).mean()

    def compute_outer_loss(self, requests: Sequence[TeamRequest], solutions: Sequence[str]) -> Tensor:
        """Return the loss of stage 2: the last member's cross-entropy on `solutions`, through all rounds."""
        state, suffix, _ = self.run_rounds(requests)
        return self.compute_cross_entropy(state, suffix, solutions)

    def compute_cross_entropy(self, state: DecoderState, suffix: Chunk, solutions: Sequence[str]) -> Tensor:
        """Return the last member's cross-entropy on `solutions`, given `state` and `suffix` from `run_rounds`."""
        policy = self.last_member.policy
        replies = [self.last_member.encode_reply(solution) for solution in solutions]
        targets = pad_rows(replies, "right").to(policy.device)
        inputs = suffix + Chunk.from_tokens(policy, [reply[:-1] for reply in replies], padding_side="right")
        logits = state.compute_logits(inputs, logits_to_keep=targets.shape[1])
        return cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=PADDING_ID)

    def run_rounds(
        self,
        requests: Sequence[TeamRequest],
        mode: MessageMode = MessageMode.LATENT,
        sampler: NucleusSampler | None = None,
    ) -> tuple[DecoderState, Chunk, list[int]]:
        """Run every turn except the last member's last one. `MessageMode.TEXT` requires `sampler`.

        Return the last member's decoder state and prompt suffix for that turn, and each row's number of decoded tokens.
        """
        get_prefix_state = functools.cache(lambda name: self._prefill_requests(name, requests))
        step_count = 0 if mode is MessageMode.NO_STEPS else self.config.latent_steps
        turns = [] if mode is MessageMode.ALONE else (list(self.members) * self.config.rounds)[:-1]
        outputs: dict[str, Any] = {}
        decoded_counts = [0] * len(requests)
        for name in turns:
            member = self.members[name]
            suffix = self._build_prompt_suffix(name, outputs, mode, len(requests))
            prefix_state = get_prefix_state(name)
            if mode is MessageMode.TEXT and sampler:
                state = prefix_state.clone_state()
                replies = member.generate_replies(state, suffix, sampler, self.config.message_tokens)
                outputs[name] = [member.chat.decode(reply) for reply in replies]
                decoded_counts = [count + len(reply) for count, reply in zip(decoded_counts, replies, strict=True)]
            elif self.config.recompute and suffix.embeddings.requires_grad:
                outputs[name] = checkpoint(
                    self._run_latent_turn, name, prefix_state, suffix, step_count, use_reentrant=False
                )
            else:
                outputs[name] = self._run_latent_turn(name, prefix_state, suffix, step_count)
        state = get_prefix_state(self._last_name).clone_state()
        return state, self._build_prompt_suffix(self._last_name, outputs, mode, len(requests)), decoded_counts

    async def generate_answers(
        self, state: DecoderState, suffix: Chunk, decoded_counts: Sequence[int], sampler: NucleusSampler
    ) -> list[TeamResponse]:
        """Run the last member's last turn in text. The first three arguments are the results of `run_rounds`."""
        member = self.last_member
        max_tokens = self.config.reply_tokens
        with torch.no_grad():
            if self._sandbox:
                answers = await member.generate_with_repl(
                    state, suffix, sampler, max_tokens, sandbox=self._sandbox, limits=self._limits
                )
            else:
                replies = member.generate_replies(state, suffix, sampler, max_tokens)
                answers = [(member.chat.decode(reply), len(reply)) for reply in replies]
        rows = zip(answers, decoded_counts, state.row_lengths.tolist(), strict=True)
        return [
            TeamResponse(text.strip(), message_tokens + answer_tokens, position_count)
            for (text, answer_tokens), message_tokens, position_count in rows
        ]

    def build_sampler(self, seed: int, temperature: float | None = None) -> NucleusSampler:
        """Return a seeded sampler. `temperature` defaults to `team.temperature`."""
        if temperature is None:
            temperature = self.config.temperature
        generator = torch.Generator(self.last_member.policy.device).manual_seed(seed)
        return NucleusSampler(temperature, self.config.top_p, generator)

    def _prefill_requests(self, name: str, requests: Sequence[TeamRequest]) -> DecoderState:
        member_index = list(self.members).index(name)
        questions = [request.format_for_member(member_index, len(self.members)) for request in requests]
        return self.members[name].prefill_questions(questions)

    def _run_latent_turn(self, name: str, prefix_state: DecoderState, suffix: Chunk, step_count: int) -> Tensor:
        inner_link = self.inner[f"of_{name}"]
        return self.members[name].run_latent_steps(prefix_state.clone_state(), suffix, inner_link, step_count)

    def _build_prompt_suffix(self, name: str, outputs: Mapping[str, Any], mode: MessageMode, row_count: int) -> Chunk:
        """Return the prompt suffix of `name`. `outputs` holds each member's latest texts or latent states."""
        member = self.members[name]
        messages = {}
        for sender in member.config.hears:
            if sender not in outputs:
                continue
            if mode is MessageMode.TEXT:
                rows = [member.chat.encode(text) for text in outputs[sender]]
                messages[sender] = Chunk.from_tokens(member.policy, rows)
            else:
                latents = outputs[sender].roll(1, dims=0) if mode is MessageMode.SHUFFLED else outputs[sender]
                messages[sender] = Chunk.from_embeddings(self.outer[f"{sender}_to_{name}"](latents))
        return member.build_prompt_suffix(messages, row_count)


def validate_team_config(config: TeamConfig) -> None:
    """Raise `UsageError` for the first member whose name, model, tools, senders or receivers are invalid."""
    if len(config.members) < 2:
        raise UsageError(
            f"team.members has {len(config.members)} members and needs at least 2: "
            "choose a pattern with team=sequential, mixture, distillation or deliberation, or a custom one"
        )
    *other_names, last_name = config.members
    senders = {sender for member in config.members.values() for sender in member.hears}
    for name, member in config.members.items():
        key = f"team.members.{name}"
        unknown_senders = [sender for sender in member.hears if sender not in config.members]
        if not name.isidentifier():
            raise UsageError(f"{key} has an invalid name: use only letters, digits and underscores")
        if not (member.model or config.model):
            raise UsageError(f"{key} has no model: set team.model or {key}.model")
        if unknown_senders:
            raise UsageError(
                f'{key}.hears names "{unknown_senders[0]}", which is not a member: '
                f"choose from {', '.join(config.members)}"
            )
        if member.tools and name != last_name:
            raise UsageError(f"{key}.tools must be false: only the last member, {last_name}, generates text")
        if name != last_name and name not in senders:
            raise UsageError(f'{key} has no receiver: add "{name}" to team.members.NAME.hears of another member')
        if name == last_name and set(member.hears).isdisjoint(other_names):
            raise UsageError(f"{key} writes the answer but receives no message: add another member to {key}.hears")


@contextlib.contextmanager
def open_team(config: Config) -> Iterator[Team]:
    """Yield a team with newly initialized links. A model that several members use is loaded once."""
    validate_team_config(config.team)

    @functools.cache
    def load_model(name: str) -> Policy:
        return load_frozen_policy(name, None, config.model, allow_tree_attention=False)

    with contextlib.ExitStack() as stack:
        sandbox = None
        if any(member_config.tools for member_config in config.team.members.values()):
            sandbox = stack.enter_context(contextlib.closing(open_sandbox(config.sandbox, config.limits)))
        members = {}
        for name, member_config in config.team.members.items():
            policy = load_model(member_config.model or config.team.model)
            # Under the prompts of format 1, the chat template keeps its defaults, which the links are trained with,
            # and a fenced code block is part of a member's answer instead of a cell.
            chat = build_chat_renderer(policy.base_model, policy.tokenizer, config.model, read_format_1_prompts())
            chat.stops_at_cell_end = member_config.tools
            members[name] = Member(policy, chat, member_config)
        yield Team(members, config, sandbox)
