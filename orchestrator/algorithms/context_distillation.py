"""Context distillation, or internalisation: SFT on a successful node's cells, with the skills removed from its prompt.

`update.internalisation` (β) scales this loss. `benefits` maps each skill that may be distilled to its benefit h.
"""

from collections.abc import Mapping

import numpy as np

from orchestrator.trainer.samples import TrainingSample
from orchestrator.types import Node


def compute_context_distillation_weight(node: Node, benefits: Mapping[str, float], beta: float) -> float:
    """Return β · h, where h is the largest benefit among the skills that `node` read, or 0 if it is not eligible."""
    if node.success != 1 or not node.skills:
        return 0.0
    # A skill that is still on trial would be learned before it could be admitted.
    if any(name not in benefits for name in node.skills):
        return 0.0
    if names_a_skill(node):
        return 0.0
    return beta * max(benefits[name] for name in node.skills)


def names_a_skill(node: Node) -> bool:
    """Return whether a reply names a skill. Training on it would teach the model to cite a card that is not there."""
    return any(name in step.reply.casefold() for name in node.skills for step in node.steps)


def build_context_distillation_sample(node: Node, weight: float) -> TrainingSample | None:
    """Return an SFT sample of the cells that did not raise, without the skills in the prompt, or None if all raised."""
    cell_indices = [np.arange(step.cell_start, step.end) for step in node.steps if not step.raised]
    if not cell_indices:
        return None
    skill_start, skill_end = node.skill_span
    targets = np.concatenate(cell_indices) - (skill_end - skill_start)
    tokens = np.array(node.tokens[:skill_start] + node.tokens[skill_end:])
    return TrainingSample(
        tokens=tokens[: targets[-1] + 1],
        targets=targets,
        weights=np.full(len(targets), weight, dtype=np.float32),
        inference_logprobs=None,
    )
