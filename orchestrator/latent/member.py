"""One member of a latent team: its prompt layout, its latent steps, and its text generation with or without a REPL."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import TopPLogitsWarper

from orchestrator.agent.chat import ChatRenderer
from orchestrator.agent.prompts import Prompts
from orchestrator.config import Limits, MemberConfig
from orchestrator.latent.decoder_state import PADDING_ID, Chunk, DecoderState
from orchestrator.models.policy import Policy
from orchestrator.rollout.repl import LimitedRepl
from orchestrator.sandbox.protocol import CallResult, Sandbox, SubagentWait, ToolCall

_RMS_SAMPLE_TOKENS = 4096
_MAX_CONCURRENT_CELLS = 2


@dataclass(frozen=True)
class NucleusSampler:
    """Top-p sampling, or greedy decoding if `temperature` is 0."""

    temperature: float
    top_p: float
    generator: torch.Generator

    def sample_tokens(self, logits: Tensor) -> list[int]:
        if not self.temperature:
            return logits.argmax(-1).tolist()
        filtered_logits = TopPLogitsWarper(self.top_p)(None, logits / self.temperature)
        return torch.multinomial(filtered_logits.softmax(-1), 1, generator=self.generator)[:, 0].tolist()


@dataclass(frozen=True)
class Member:
    """A frozen model with a role.

    Its prompt is a prefix with the role and the question, and a suffix with the messages. The messages come last so
    that all rounds share the KV cache of the prefix.
    """

    policy: Policy
    chat: ChatRenderer
    config: MemberConfig

    @property
    def embedding_size(self) -> int:
        size: int = self.policy.base_model.get_input_embeddings().embedding_dim
        return size

    def compute_embedding_rms(self) -> float:
        """Estimate the root mean square of the input embeddings from the start of the vocabulary."""
        embedding = self.policy.base_model.get_input_embeddings()
        token_ids = torch.arange(min(_RMS_SAMPLE_TOKENS, embedding.num_embeddings), device=self.policy.device)
        return float(embedding(token_ids).float().square().mean().sqrt())

    def encode_prompt_prefix(self, question: str) -> Sequence[int]:
        tokens = self.chat.render_prompt(self.config.role, [], question)[0]
        return tokens[: len(tokens) - len(self.chat.after_goal_tokens)]

    def encode_message_header(self, sender: str) -> Sequence[int]:
        return self.chat.encode(f"\n\nFrom the {sender}:\n")

    def encode_reply(self, text: str) -> Sequence[int]:
        return (*self.chat.encode(text), self.policy.tokenizer.eos_token_id)

    @torch.no_grad()
    def prefill_questions(self, questions: Sequence[str]) -> DecoderState:
        """Return the decoder state after the prompt prefix of each question."""
        state = DecoderState(self.policy)
        prefixes = [self.encode_prompt_prefix(question) for question in questions]
        state.compute_hidden_states(Chunk.from_tokens(self.policy, prefixes))
        return state

    def build_prompt_suffix(self, messages: Mapping[str, Chunk], row_count: int) -> Chunk:
        """Return each sender's header and message, followed by the start of the assistant turn."""
        chunks = [
            Chunk.from_tokens(self.policy, [self.encode_message_header(sender)] * row_count) + message
            for sender, message in messages.items()
        ]
        chunks.append(Chunk.from_tokens(self.policy, [self.chat.after_goal_tokens] * row_count))
        return sum(chunks[1:], start=chunks[0])

    def run_latent_steps(
        self, state: DecoderState, suffix: Chunk, inner_link: Callable[[Tensor], Tensor], step_count: int
    ) -> Tensor:
        """Return inner_link(H), where H holds the prompt's last hidden state and one more for each latent step."""
        latents = [inner_link(state.compute_hidden_states(suffix)[:, -1:])]
        for _ in range(step_count):
            latents.append(inner_link(state.compute_hidden_states(Chunk.from_embeddings(latents[-1]))))
        return torch.cat(latents, dim=1)

    def generate_replies(
        self, state: DecoderState, chunk: Chunk, sampler: NucleusSampler, max_tokens: int
    ) -> list[list[int]]:
        """Return a reply for each row, which is empty if that row of `chunk` is all padding.

        The last token of a reply is not yet in `state`.
        """
        is_active = chunk.mask.any(dim=1).tolist()
        replies: list[list[int]] = [[] for _ in is_active]
        while any(is_active):
            tokens = sampler.sample_tokens(state.compute_logits(chunk)[:, -1])
            has_capacity = state.remaining_positions > 0
            for row, reply in enumerate(replies):
                if is_active[row]:
                    reply.append(tokens[row])
                    is_active[row] = len(reply) < max_tokens and has_capacity and not self.chat.is_reply_complete(reply)
            next_inputs = [[token if active else PADDING_ID] for token, active in zip(tokens, is_active, strict=True)]
            chunk = Chunk.from_tokens(self.policy, next_inputs)
        return replies

    async def generate_with_repl(
        self,
        state: DecoderState,
        chunk: Chunk,
        sampler: NucleusSampler,
        max_tokens: int,
        sandbox: Sandbox,
        limits: Limits,
    ) -> list[tuple[str, int]]:
        """Alternate replies and cell outputs, and return each row's answer and its number of decoded tokens.

        The answer is the first reply without a cell, or the value that a cell passes to `finish`.
        """
        rows = range(len(chunk.mask))
        answers = ["" for _ in rows]
        decoded_counts = [0 for _ in rows]

        async def handle_reply(row: int, reply: Sequence[int], repl: LimitedRepl) -> Sequence[int]:
            """Run the cell in `reply`, and return the row's next input, which is empty once the row has finished."""
            if not reply:
                return []
            answers[row] = self.chat.decode(reply)
            decoded_counts[row] += len(reply)
            cell = self.chat.parser.find_closed_cell(answers[row])
            if cell is None:
                return []
            result = await repl.run_cell(cell.code, _NoToolsHost())
            if result.finished:
                answers[row] = f"Answer: {result.value}"
                return []
            answers[row] = ""
            return [reply[-1], *self.chat.render_observation(reply[-1], result.output or Prompts.no_output)]

        cpu_slots = asyncio.Semaphore(_MAX_CONCURRENT_CELLS)
        with contextlib.ExitStack() as stack:
            repls = [LimitedRepl(sandbox, limits, cpu_slots, [], context=None, seed=0) for _ in rows]
            for repl in repls:
                stack.callback(repl.close)
            for _ in range(limits.steps):
                replies = self.generate_replies(state, chunk, sampler, max_tokens)
                next_inputs = await asyncio.gather(*map(handle_reply, rows, replies, repls, strict=True))
                next_inputs = [tokens if len(tokens) < state.remaining_positions else [] for tokens in next_inputs]
                if not any(next_inputs):
                    break
                chunk = Chunk.from_tokens(self.policy, next_inputs)
        return list(zip(answers, decoded_counts, strict=True))


class _NoToolsHost:
    """A `CellHost` that rejects every tool call and every delegation."""

    async def handle_call(self, call: ToolCall) -> CallResult:
        return CallResult(error="there are no tools here")

    async def handle_wait(self, wait: SubagentWait) -> Mapping[int, CallResult]:
        return {launch.id: CallResult(error="a team's member cannot delegate") for launch in wait.launched}
