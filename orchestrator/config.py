"""Every setting, with its type, range and default. Hydra checks keys against these classes.

Field names are public config keys, and are stored in run directories. docs/settings.md is generated from this module.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

from proposer.settings import ProposerConfig
from skills.settings import SkillsConfig

NonNegativeInt = Annotated[int, Field(ge=0)]
PositiveInt = Annotated[int, Field(ge=1)]
NonNegativeFloat = Annotated[float, Field(ge=0, allow_inf_nan=False)]
PositiveFloat = Annotated[float, Field(gt=0, allow_inf_nan=False)]

API_CONCURRENCY = 16
"""The default of `rollout.concurrency` where the policy is an endpoint."""


@dataclass
class WorkerConfig:
    """A frozen model: a local one, one behind an endpoint, or a trained latent team."""

    model: str | None = None
    """A Hub id or a directory. With `url`, the endpoint's name for its model."""
    url: Annotated[str, Field(pattern="^https?://")] | None = None
    """An OpenAI-compatible endpoint, such as `http://localhost:8000/v1`."""
    key_variable: str | None = None
    """The environment variable that holds the API key. No key is sent unless one is named."""
    team: str | None = None
    """The run directory of `r2orch team train`."""
    about: str = ""
    """The description of this worker in the policy's prompt."""
    cost: NonNegativeFloat = 0.0
    """The reward penalty for each 1,000 input and output tokens."""
    reply_tokens: PositiveInt = 512
    """The maximum length of a response."""
    seconds: PositiveFloat = 300.0
    """The timeout of one request to an endpoint. After four timeouts the run stops, and the same command resumes it."""


@dataclass
class ModelConfig:
    """The policy model."""

    name: str | None = None
    """A Hub id or a directory. If it is not set, a model of `model.shape` is trained from scratch, with its own
    tokenizer."""
    shape: dict[str, Any] = field(default_factory=dict)
    """The transformers config of a model that is trained from scratch."""
    lora_rank: NonNegativeInt = 0
    """The rank of the LoRA adapter. 0 trains all weights. A LoRA checkpoint as `model.name` is first merged into its
    base."""
    device: str = "auto"
    """A torch device, such as `cpu` or `cuda:1`. `auto` prefers a GPU."""
    template_args: dict[str, Any] = field(default_factory=dict)
    """Arguments of the chat template. `enable_thinking` is false unless it is set here."""
    api: WorkerConfig = field(default_factory=WorkerConfig)
    """An endpoint whose model is the policy. The run then updates no weights, and only writes and tests skills."""


@dataclass
class WarmStartConfig:
    """SFT before RL, on the traces at `path`, on those of a `teacher`, or else on the family's scripted policy."""

    path: str | None = None
    """The directory of an evaluation or a run, whose successful nodes are used, or a JSON Lines file of chats."""
    teacher: WorkerConfig = field(default_factory=WorkerConfig)
    """An endpoint whose model generates the traces on training tasks."""
    trees: NonNegativeInt = 0
    """The number of trees that the scripted policy or the teacher generates. With 0, a teacher generates 256."""
    steps: PositiveInt = 100
    """The number of optimizer steps."""
    batch: PositiveInt = 8
    """The number of traces in a step."""
    lr: PositiveFloat = 1e-4
    """The initial learning rate."""

    @property
    def is_enabled(self) -> bool:
        return bool(self.trees or self.path or self.teacher.url)


@dataclass
class Columns:
    """The names of a task file's columns, where they are not among the usual ones. A dotted path selects a nested
    value."""

    question: str | None = None
    """The column of the question."""
    answer: str | None = None
    """The column of the gold answer."""
    choices: str | None = None
    """The column of a multiple-choice question's options."""
    context: str | None = None
    """The column of the passages or the document."""
    tests: str | None = None
    """The column of a code task's tests."""
    level: str | None = None
    """The column of the difficulty level."""


@dataclass
class SourceConfig:
    """One source of tasks."""

    family: str = "???"
    """A built-in task family's name, or a class, as `module.Class` or `file.py:Class`."""
    path: str | None = None
    """A file of tasks, or a directory of such files."""
    heldout_path: str | None = None
    """A file or a directory of held-out tasks."""
    dataset: str | None = None
    """A Hub dataset, which is read if neither path is set."""
    subset: str | None = None
    """The Hub dataset's configuration name."""
    split: str = "train"
    """The Hub dataset's training split."""
    heldout_split: str | None = None
    """The Hub dataset's held-out split."""
    columns: Columns = field(default_factory=Columns)
    heldout: NonNegativeInt = 100
    """The number of evaluated tasks. Without a held-out source they are split off, up to a fifth of the tasks."""
    split_seed: NonNegativeInt = 0
    """The seed of the held-out split. It is separate from `seed`, so that all jobs of a sweep are scored on the same
    tasks."""
    levels: list[str] = field(default_factory=list)
    """The levels to keep. An empty list keeps all."""
    generated: NonNegativeInt = 10**9
    """The number of training tasks of a family that generates them. Each is generated on first use."""
    options: dict[str, Any] = field(default_factory=dict)
    """The family's options."""
    weight: PositiveFloat = 1.0
    """The relative sampling weight of this source among the run's sources."""


@dataclass
class TasksConfig(SourceConfig):
    """The task sources of a run."""

    mix: list[SourceConfig] = field(default_factory=list)
    """Further sources to train on, each with the settings above."""


@dataclass
class Limits:
    """The budgets of a node, a tree and a cell. The host enforces them, and no cell can read or change them."""

    max_depth: NonNegativeInt = 6
    """The maximum depth of delegation. 0 is the single-agent baseline."""
    steps: PositiveInt = 25
    """The maximum number of replies of one node."""
    context_tokens: PositiveInt = 8192
    """The maximum length of a node's token sequence."""
    reply_tokens: PositiveInt = 512
    """The maximum length of one reply."""
    reasoning_tokens: NonNegativeInt = 4096
    """Added to `limits.reply_tokens` for a model that reasons before it replies."""
    tree_nodes: PositiveInt = 256
    """The maximum number of nodes in a tree."""
    tree_tokens: PositiveInt = 200_000
    """The maximum number of sampled tokens in a tree. Replies in progress at the limit are completed."""
    cell_seconds: PositiveFloat = 10.0
    """The timeout of a cell. Waiting for tools, children or a free core is not counted."""
    cell_calls: PositiveInt = 10_000
    """The maximum number of calls from one cell to the host."""
    cell_memory_mb: PositiveInt = 512
    """The memory limit of one node's process, in MiB."""
    output_chars: PositiveInt = 2000
    """The maximum length of a cell's output. Longer output keeps its start and its end."""


@dataclass
class SandboxConfig:
    """The confinement of model-written code."""

    kind: Annotated[str, Field(pattern="^(auto|landlock|seccomp|monty)$")] = "auto"
    """`auto` tries `landlock`, then `seccomp`."""
    monty_fallback: bool = False
    """Whether `auto` uses Monty where the kernel cannot confine CPython."""
    packages: list[str] = field(default_factory=list)
    """Installed packages that cells may import, in addition to numpy, pandas, sympy and sqlite3."""


@dataclass
class SamplerConfig:
    """The inference engine of the policy."""

    kind: Annotated[str, Field(pattern="^(auto|local|vllm)$")] = "auto"
    """`auto` is vLLM for a pretrained model if vLLM and a GPU are present, or if `sampler.urls` or `sampler.devices` is
    set."""
    batch: PositiveInt = 64
    """The local sampler's maximum number of replies in a decoding batch."""
    cache_tokens: PositiveInt = 32_768
    """The capacity of the local sampler's KV cache, which also bounds one batch."""
    urls: list[str] = field(default_factory=list)
    """Running vLLM servers, which must see the run directory at the same path. Without any, the run starts its own."""
    devices: list[NonNegativeInt] = field(default_factory=list)
    """The GPUs of the servers that the run starts. Without any, one server shares the trainer's GPU."""
    tensor_parallel: PositiveInt = 1
    """The number of `sampler.devices` for each server."""
    memory_share: Annotated[float, Field(gt=0, lt=1)] | None = None
    """vLLM's GPU memory utilization. The default is 0.9 on `sampler.devices`, and 0.4 on the trainer's GPU."""
    sleeps: bool = False
    """Whether the server releases its GPU memory during each update."""
    python: str | None = None
    """The interpreter that has vLLM, if it is not the trainer's."""
    arguments: list[str] = field(default_factory=list)
    """Further command-line arguments of the vLLM server."""
    start_seconds: PositiveFloat = 900.0
    """The timeout of a server's start-up."""
    stall_seconds: PositiveFloat = 600.0
    """The run stops if a server with pending requests sends no response for this long."""


@dataclass
class RolloutConfig:
    """Rollout generation."""

    groups: PositiveInt = 16
    """The number of groups, and so of tasks, in a cycle."""
    trees: Annotated[int, Field(ge=2)] = 8
    """The number of trees in a group."""
    refills: NonNegativeInt = 2
    """Dynamic sampling: the maximum number of further rounds in a cycle that replace groups without a learning
    signal."""
    search_attempts: NonNegativeInt = 8
    """Self-imitation: the maximum number of earlier replies that are tried on an unsolved task. Each is a rollout."""
    staleness: NonNegativeInt | None = None
    """The maximum number of cycles between a group's launch and its update. The default is 3 if the sampler has its own
    device, else 0."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature of training trees."""
    concurrency: PositiveInt = 256
    """The maximum number of running nodes. Parents that wait for children are not counted."""
    instructions: str | None = None
    """Replaces the built-in instructions at the start of every prompt."""
    mention_inherit: bool = False
    """Whether the built-in instructions describe `inherit=True`."""
    max_outages: PositiveInt = 3
    """The run fails after this many consecutive cycles in which every tree is unknown."""
    max_idle: PositiveInt = 50
    """The run stops after this many consecutive cycles without a learning signal."""


@dataclass
class ScoringConfig:
    """The source of each node's success."""

    children: Annotated[str, Field(pattern="^(exact|judge|root)$")] = "exact"
    """`exact` is the family's check, and falls back to the root's success for a child that it cannot check."""
    roots: Annotated[str, Field(pattern="^(exact|judge)$")] = "exact"
    """`judge` has the judge compare an answer that failed the exact check with the gold answer."""
    rubric: str = "It did what it was asked, and its answer follows from what it saw."
    """The criterion that the judge applies to a child."""
    judge: WorkerConfig = field(default_factory=WorkerConfig)
    """The judge model."""


@dataclass
class EvalConfig:
    """Evaluation. A training run reads only `eval.skills`."""

    skills: Annotated[str, Field(pattern="^(with|without|both)$")] = "both"
    """The skill conditions to evaluate. `without` also skips a training run's second evaluation, with skills."""
    agents: Annotated[str, Field(pattern="^(recursive|single|both)$")] = "recursive"
    """The agents to evaluate. `single` has `limits.max_depth=0`."""
    single_steps: PositiveInt | None = None
    """`limits.steps` for the single agent, which cannot spend steps in children."""
    samples: PositiveInt = 1
    """The number of trees for each task."""
    temperature: NonNegativeFloat = 0.0
    """The sampling temperature. 0 is greedy."""
    out: str | None = None
    """The output directory. The default is named after the settings, so that the same command resumes."""
    api: WorkerConfig = field(default_factory=WorkerConfig)
    """An endpoint whose model is evaluated in place of a local one."""


@dataclass
class MemberConfig:
    """One member of a latent team."""

    model: str | None = None
    """A Hub id or a directory. The default is `team.model`."""
    role: str = ""
    """The role description in this member's prompt."""
    hears: list[str] = field(default_factory=list)
    """The members whose latest messages it receives. A member that runs later is received from the second round on."""
    tools: bool = False
    """Whether the last member may run cells in the confined REPL before it answers."""


@dataclass
class TeamConfig:
    """A latent team, for `r2orch team`."""

    members: dict[str, MemberConfig] = field(default_factory=dict)
    """The members, in the order in which they run. The last one answers."""
    model: str | None = None
    """The default model of the members."""
    rounds: PositiveInt = 3
    """The number of rounds of messages."""
    latent_steps: NonNegativeInt = 32
    """The number of latent steps in a member's turn."""
    inner_steps: NonNegativeInt = 1000
    """The number of optimizer steps of stage 1, which trains the inner links."""
    outer_steps: NonNegativeInt = 1000
    """The number of optimizer steps of stage 2, which trains the outer links."""
    batch: PositiveInt = 4
    """The number of tasks in a step."""
    lr: PositiveFloat = 5e-4
    """The peak learning rate of both stages."""
    recompute: bool = True
    """Activation checkpointing in stage 2: one turn's activations are kept at a time, at the cost of a second forward
    pass."""
    temperature: NonNegativeFloat = 0.6
    """The sampling temperature of answers."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 0.95
    """The nucleus sampling threshold of answers."""
    reply_tokens: PositiveInt = 512
    """The maximum length of an answer."""
    message_tokens: PositiveInt = 256
    """The maximum length of a message in the text-message control."""
    eval_batch: Annotated[int, Field(ge=2)] = 16
    """The number of tasks in an evaluation batch."""


@dataclass
class UpdateConfig:
    """The loss and the optimizer."""

    lr: PositiveFloat = 3e-6
    """AdamW's learning rate."""
    weight_decay: NonNegativeFloat = 0.017
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """The gradient clipping threshold."""
    max_ratio: PositiveFloat = 5.0
    """CISPO's upper clip of the importance ratio."""
    micro_batch_tokens: PositiveInt | None = None
    """The number of distinct tokens in one forward pass. The default follows the model's size and the GPU's free
    memory."""
    compile: bool = True
    """Whether layers are compiled around FlexAttention on a GPU."""
    parallel: Annotated[str, Field(pattern="^(ddp|fsdp)$")] = "ddp"
    """With several ranks, `ddp` replicates the model, and `fsdp` shards the weights and the optimizer with FSDP2."""
    credit: Annotated[str, Field(pattern="^(rao|successes|none)$")] = "rao"
    """`rao` is the policy gradient with RAO's advantages, `successes` is SFT on successful nodes, and `none` leaves
    only context distillation."""
    delegation_bonus: NonNegativeFloat = 0.0
    """RAO's λ: the weight of the children's mean success in a node's reward."""
    internalisation: NonNegativeFloat = 1.0
    """β: the weight of context distillation, which trains successful nodes without the skills that they read."""
    rehearsals: NonNegativeInt = 3
    """The number of further optimizer steps in a cycle on the samples with a likelihood loss, which need no fresh
    rollouts."""
    replay_steps: NonNegativeInt | None = None
    """Self-imitation: the maximum number of SFT steps in a cycle on the run's own successes. 0 turns it off. The
    default is 24 in a run with skills and context distillation, and otherwise 0."""
    replay_batch: PositiveInt = 16
    """The number of nodes in a replay step."""


@dataclass
class KeepConfig:
    """Retention of files in the run directory."""

    checkpoints: PositiveInt = 2
    """The number of latest checkpoints to keep, in addition to the one with the best zero-skill success."""
    trees: PositiveInt = 200
    """The number of latest cycles whose trees are kept, in addition to every cycle with an evaluation."""


@dataclass
class LibraryConfig:
    """The skill library's database."""

    url: str | None = None
    """A SQLAlchemy URL. The default is a SQLite file in the run directory."""


@dataclass
class WandbConfig:
    """Logging to wandb."""

    mode: Annotated[str, Field(pattern="^(offline|online|disabled)$")] = "offline"
    """`offline` writes files in the run directory, and sends nothing."""
    project: str = "r2orch"
    """The wandb project."""
    entity: str | None = None
    """The wandb user or team."""
    group: str | None = None
    """The wandb group. The jobs of a sweep share one that is named after its command."""


@dataclass
class Config:
    """The settings of a run."""

    run_dir: str | None = None
    """The run directory. The default is under `runs/` and named after the settings, so that the same command
    resumes."""
    seed: NonNegativeInt = 0
    """The seed from which every random choice derives."""
    cycles: NonNegativeInt = 100
    """The run stops after this many cycles."""
    rollouts: PositiveInt | None = None
    """The run stops after this many training trees. Recipes are compared at equal rollouts."""
    stop_at: Annotated[float, Field(gt=0, le=1)] | None = None
    """The run stops when zero-skill success reaches this value. With `model.api`, it is success with skills."""
    label: str = "default"
    """The recipe's name, in directory names and comparisons."""
    probe: bool = False
    """Whether to run one cycle in a temporary directory, and print the projected cost of the whole run."""
    eval_every: PositiveInt = 10
    """The number of cycles between evaluations."""
    commit_every: PositiveInt = 1
    """The number of cycles between checkpoints."""
    keep: KeepConfig = field(default_factory=KeepConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    warm_start: WarmStartConfig = field(default_factory=WarmStartConfig)
    tasks: TasksConfig = field(default_factory=TasksConfig)
    limits: Limits = field(default_factory=Limits)
    sandbox: SandboxConfig = field(default_factory=SandboxConfig)
    sampler: SamplerConfig = field(default_factory=SamplerConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    workers: dict[str, WorkerConfig] = field(default_factory=dict)
    """The frozen models that a cell can call with `ask`, by name."""
    scoring: ScoringConfig = field(default_factory=ScoringConfig)
    team: TeamConfig = field(default_factory=TeamConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    update: UpdateConfig = field(default_factory=UpdateConfig)
    skills: SkillsConfig = field(default_factory=SkillsConfig)
    proposer: ProposerConfig = field(default_factory=ProposerConfig)
    library: LibraryConfig = field(default_factory=LibraryConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)

    @property
    def score_section(self) -> str:
        """The metrics whose held-out success is the run's score. Without weights, only skills can change success."""
        return "with_skills" if self.model.api.url and self.eval.skills != "without" else "zero_skill"

    def has_reached_stop_condition(self, cycles: int, rollouts: int, score: float | None) -> bool:
        """Return whether the run has reached its limit of cycles, its limit of rollouts or its target score."""
        if self.rollouts is not None and rollouts >= self.rollouts:
            return True
        if self.stop_at is not None and score is not None and score >= self.stop_at:
            return True
        return cycles >= self.cycles
