"""A minimal environment with Gymnasium's interface, for the `interactive` family."""


class Corridor:
    def __init__(self, row):
        self.remaining_doors = row["doors"]

    def reset(self):
        return f"Go on through {self.remaining_doors} doors.", {}

    def step(self, command):
        if command == "on":
            self.remaining_doors -= 1
        is_terminated = self.remaining_doors == 0
        reward = 1.0 if is_terminated else 0.0
        return f"{self.remaining_doors} to go.", reward, is_terminated, False, {}
