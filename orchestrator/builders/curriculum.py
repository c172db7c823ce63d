"""Builds a run's skill writer, its skill retrieval and its Proposer."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from orchestrator.agent.chat import BaseChatRenderer
from orchestrator.config import Config
from orchestrator.curriculum.reply_writer import ReplyWriter
from orchestrator.curriculum.writer_budget import WriterBudget
from orchestrator.errors import UsageError
from orchestrator.tasks.pool import TaskPool
from proposer.bayes import BayesProposer
from proposer.llm import LlmProposer
from proposer.protocol import Proposer
from proposer.uniform import UniformProposer
from skills.cards import Card
from skills.extraction import Failure, Writer
from skills.lifecycle import Skill
from skills.retrieval import IndexBuilder, SkillSnapshot, build_bm25_index, create_embedding_index_builder
from skills.settings import SkillsConfig
from skills.writer import ModelWriter

if TYPE_CHECKING:
    from orchestrator.curriculum.frozen_model import FrozenBaseModel
    from orchestrator.curriculum.proposer_model import AdapterProposerModel


def build_skill_writer(
    config: Config,
    pool: TaskPool,
    frozen_model: FrozenBaseModel | None,
    budget: WriterBudget,
    reply_writer: ReplyWriter,
    log_message: Callable[[str], None],
    skills: Mapping[str, Skill] | None = None,
) -> Writer | None:
    """Return the writer that turns failures into cards, or None if the run writes no skills.

    With `skills.writer.kind=auto` the order of preference is an endpoint, the family's writer, and the base model.
    The last is skipped while tasks share their replies, since self-imitation learns those without cards.
    `frozen_model` is None if the policy is an endpoint.
    """
    writer_config = config.skills.writer
    if not config.skills.enabled or writer_config.kind == "none":
        return None
    if writer_config.kind == "replies":
        return reply_writer.write_cards
    if frozen_model is None or (writer_config.url and writer_config.kind == "auto"):
        from orchestrator.curriculum.endpoint_writer import build_endpoint_completer

        complete_prompts = build_endpoint_completer(writer_config, config.model.api)
        return ModelWriter(complete_prompts, writer_config.attempts, uses_json=True, skills=skills)
    base_model_writer = ModelWriter(frozen_model.generate_replies, writer_config.attempts, skills=skills)
    if writer_config.kind == "base":
        return base_model_writer

    if not config.model.name:
        for name in (name for name, family in pool.families.items() if not family.writer):
            log_message(f"No model will write skills for {name}: one that is trained from scratch cannot write.")

    def write_cards(failures: Sequence[Failure]) -> Iterator[Card]:
        for name in dict.fromkeys(failure.family for failure in failures):
            family_failures = [failure for failure in failures if failure.family == name]
            if family_writer := pool.families[name].writer:
                yield from family_writer(family_failures)
            elif config.model.name and not reply_writer.applies_to(name) and budget.allow_base_model():
                yield from base_model_writer(family_failures)

    return write_cards


def build_skill_index(config: SkillsConfig) -> IndexBuilder:
    """Return the function that indexes cards for retrieval: by BM25, or by the model `skills.embeddings`."""
    if not config.embeddings:
        return build_bm25_index
    try:
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(config.embeddings, device="cpu")
    except ImportError as error:
        raise UsageError("skills.embeddings needs the `embeddings` extra") from error
    except (OSError, ValueError) as error:
        raise UsageError(f"skills.embeddings: cannot load {config.embeddings}: {str(error).splitlines()[0]}") from error
    embed_texts = functools.partial(model.encode, normalize_embeddings=True, show_progress_bar=False)
    return create_embedding_index_builder(embed_texts, config.least_similarity)


def build_snapshot_factory(
    config: SkillsConfig, chat: BaseChatRenderer, build_index: IndexBuilder
) -> Callable[[Iterable[Card]], SkillSnapshot]:
    """Return a function that indexes cards, with retrieval limited by `skills.per_node` and `skills.prompt_tokens`."""

    def count_tokens(text: str) -> int:
        return len(chat.encode(text))

    return functools.partial(
        SkillSnapshot,
        max_cards=config.per_node,
        max_tokens=config.prompt_tokens,
        count_tokens=count_tokens,
        build_index=build_index,
    )


def build_proposer(
    config: Config,
    pool: TaskPool,
    frozen_model: FrozenBaseModel | None,
    parameter_count: int,
    log_message: Callable[[str], None],
) -> tuple[Proposer, AdapterProposerModel | None]:
    """Return the Proposer, and its trainable model if it has one. `parameter_count` is that of the policy."""
    proposer_config = config.proposer
    if proposer_config.kind == "uniform":
        return UniformProposer(pool), None
    if proposer_config.kind == "llm":
        if frozen_model and parameter_count >= proposer_config.least_weights:
            from orchestrator.curriculum.proposer_model import AdapterProposerModel

            proposer_model = AdapterProposerModel(frozen_model, proposer_config.lr)
            return LlmProposer(pool, proposer_model), proposer_model
        cause = "An endpoint has no weights for the `llm` Proposer"
        if frozen_model:
            cause = f"The model has {parameter_count:,} parameters, fewer than proposer.least_weights"
        log_message(f"{cause}, so the `bayes` Proposer selects the tasks, by the {proposer_config.score} score.")
    return BayesProposer(pool, proposer_config), None
