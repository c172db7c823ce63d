"""The outer loop's settings for skills."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

PositiveInt = Annotated[int, Field(ge=1)]
Probability = Annotated[float, Field(ge=0, le=1)]
OpenProbability = Annotated[float, Field(gt=0, lt=1)]


@dataclass
class WriterConfig:
    """The skill writer."""

    kind: Annotated[str, Field(pattern="^(auto|base|replies|none)$")] = "auto"
    """`auto` is the endpoint if `url` is set, else the task family's writer, else the frozen pretrained base model.
    `replies` needs no model: it makes cards from the replies that self-imitation has found."""
    url: Annotated[str, Field(pattern="^https?://")] | None = None
    """An OpenAI-compatible endpoint, such as `http://localhost:8000/v1`. Failed training episodes are sent to it."""
    model: str | None = None
    """The endpoint's name for its model."""
    attempts: PositiveInt = 4
    """The number of cards requested from a model in one cycle."""
    reply_tokens: PositiveInt = 200
    """The maximum length of the model's response."""


@dataclass
class SkillsConfig:
    """Skill retrieval, the admission test and the withdrawal test."""

    enabled: bool = True
    """Whether the run writes, retrieves and tests skills."""
    seed_file: str | None = None
    """A file or directory that `r2orch skills import` reads. Its cards start on trial."""
    seed_run: str | None = None
    """Another run's directory, or a library's URL. Its skills of this run's families start on trial."""
    max_in_use: PositiveInt = 200
    """The maximum number of trial and active skills. At the limit, a writer can only rewrite cards."""
    per_node: PositiveInt = 3
    """The maximum number of skills that a node retrieves."""
    prompt_tokens: PositiveInt = 400
    """The maximum number of tokens that skills add to a node's prompt."""
    embeddings: str | None = None
    """A sentence-transformers model for retrieval, in place of BM25."""
    least_similarity: Probability = 0.3
    """With `skills.embeddings`, the minimum cosine similarity of a retrieved card."""
    test: Annotated[str, Field(pattern="^(betting|bootstrap)$")] = "betting"
    """`betting` is the anytime-valid e-value test, and `bootstrap` is R²Orch's Bayesian bootstrap."""
    margin: OpenProbability = 0.10
    """A skill is withdrawn once it is shown to add less than this to success."""
    alpha: OpenProbability = 0.05
    """The error probability of each test."""
    withdraw: bool = True
    """Whether an active skill can be withdrawn."""
    max_on_trial: PositiveInt = 4
    """A writer adds no card while this many are on trial, not counting those whose tasks are solved without them."""
    trial_groups: PositiveInt = 150
    """An undecided trial is rejected after this many groups."""
    per_group: PositiveInt = 3
    """The maximum number of skills that a group tests. `skills.per_node` and `rollout.trees` also limit it."""
    hidden_share: OpenProbability = 0.5
    """In a group that tests one skill, the fraction of the trees from which it is hidden."""
    candidate: Annotated[str, Field(pattern="^(aimed|thompson)$")] = "aimed"
    """How a group's candidate is selected. `thompson` is R²Orch's rule, which tests one skill in a group."""
    aimed_share: Probability = 0.25
    """The fraction of groups that test the skills closest to a decision. It grows with more than four on trial."""
    max_targets: PositiveInt = 12
    """The maximum number of skills over which a batch's `skills.aimed_share` is spread."""
    audit_share: Probability = 0.10
    """The fraction of groups that retest a withdrawn skill, to detect that the policy needs it again."""
    writer: WriterConfig = field(default_factory=WriterConfig)
