"""A custom environment, written as an ordinary class: `r2orch train tasks.family=examples/stockroom.py:Stockroom`."""

import random
from collections.abc import Iterator

ITEMS = ["bolts", "nuts", "nails", "screws", "hooks", "pins"]


class Stockroom:
    """Finish with a number."""

    @staticmethod
    def tasks() -> Iterator[dict[str, object]]:
        """Yield the constructor's arguments for each task. If `tasks.path` is set, its rows are used instead."""
        rng = random.Random(0)
        for _ in range(200):
            yield {"item": rng.choice(ITEMS), "stock": {item: rng.randrange(100) for item in ITEMS}}

    def __init__(self, item: str, stock: dict[str, int]) -> None:
        self.goal = f"How many {item} are in stock?"
        self._item = item
        self._stock = stock

    # A public method is a tool. The policy reads its signature, its docstring and the message of a `ValueError`.
    def count(self, item: str) -> int:
        """How many there are of an item."""
        if item not in self._stock:
            raise ValueError(f"there are only {', '.join(self._stock)}")
        return self._stock[item]

    def score(self, answer: int) -> float:
        return answer == self._stock[self._item]

    def solution(self) -> int:
        """Solve the task with the tools. This method is optional: `tasks check` and the SFT warm start replay it."""
        return self.count(self._item)
