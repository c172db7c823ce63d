"""Loads the cards that a new run starts with, from `skills.seed_run` and `skills.seed_file`."""

from pathlib import Path

from orchestrator.agent.chat import BaseChatRenderer
from orchestrator.errors import UsageError
from orchestrator.reporting.terminal import Terminal
from orchestrator.run.inputs import RunInputs
from orchestrator.storage.library_access import open_library
from orchestrator.tasks.pool import TaskPool
from skills.cards import ANY_FAMILY, Card, Decision, State
from skills.formats.files import read_skills
from skills.settings import SkillsConfig


def load_seed_cards(config: SkillsConfig, pool: TaskPool, terminal: Terminal) -> list[Card]:
    """Return the seed cards. A card of `skills.seed_file` replaces the card of its name from `skills.seed_run`."""
    file_cards = _read_seed_file(config.seed_file, pool, terminal) if config.seed_file else []
    run_cards = _read_seed_run(config.seed_run, pool) if config.seed_run else []
    cards = list({card.name: card for card in run_cards + file_cards}.values())
    if len(cards) > config.max_in_use:
        raise UsageError(f"there are {len(cards)} cards to start with, and skills.max_in_use is {config.max_in_use}")
    return cards


def _read_seed_file(seed_file: str, pool: TaskPool, terminal: Terminal) -> list[Card]:
    parsed_skills = read_skills(Path(seed_file).expanduser())
    for note in parsed_skills.notes:
        terminal.log_message(f"skills.seed_file: {note}", "yellow")
    for card in parsed_skills.cards:
        if not _matches_family(card, pool):
            raise UsageError(f"{seed_file}: the family of {card.name} must be {' or '.join(pool.families)}")
    return parsed_skills.cards


def _read_seed_run(seed_run: str, pool: TaskPool) -> list[Card]:
    decisions = open_library(seed_run).get_current_state().values()
    return [decision.card for decision in decisions if _matches_family(decision.card, pool) and _is_reusable(decision)]


def _matches_family(card: Card, pool: TaskPool) -> bool:
    return card.family == ANY_FAMILY or card.family in pool.families


def _is_reusable(decision: Decision) -> bool:
    """Return whether the skill is in use or was withdrawn by a test, which is a fact about that run's weights only."""
    return decision.state.in_use or (decision.state is State.WITHDRAWN and not decision.held)


def require_seed_cards_fit(inputs: RunInputs, chat: BaseChatRenderer) -> None:
    """Raise `UsageError` if a seed card of a new run exceeds `skills.prompt_tokens`."""
    if inputs.last_commit:
        return
    max_tokens = inputs.config.skills.prompt_tokens
    for decision in inputs.lifecycle.decisions:
        token_count = len(chat.encode(decision.card.text))
        if token_count > max_tokens:
            raise UsageError(
                f"the seed skill {decision.card.name} has {token_count} tokens, so no node could read it: "
                f"shorten it, or raise skills.prompt_tokens from {max_tokens}"
            )
