"""The baseline Proposer, which samples uniformly from each family's tasks."""

import random

from proposer.protocol import GetSkillNames, Proposer, TaskCatalog


class UniformProposer(Proposer):
    def __init__(self, catalog: TaskCatalog) -> None:
        self._catalog = catalog

    def propose_tasks(self, count: int, cycle: int, get_skill_names: GetSkillNames, rng: random.Random) -> list[int]:
        return self._catalog.sample_tasks(count, rng)
