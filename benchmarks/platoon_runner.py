"""Times scripted episodes in platoon, for the `runtime` benchmark. It runs in platoon's virtual environment.

It reads a JSON list of episodes from stdin, each a list of replies, and prints the seconds of each as a JSON list. The
time in platoon's scripted policy is subtracted, because that decodes every prompt and stands in for the model.
"""

import asyncio
import json
import sys
import tempfile
import time
from typing import Any

from platoon.testing import ScriptedPolicy, run_episode


class TimedPolicy(ScriptedPolicy):
    sampling_seconds = 0.0

    async def sample_async(self, *args: Any, **kwargs: Any) -> Any:
        start_time = time.perf_counter()
        reply = await super().sample_async(*args, **kwargs)
        self.sampling_seconds += time.perf_counter() - start_time
        return reply


async def time_episode(replies: list[str]) -> float:
    policy = TimedPolicy(replies)
    start_time = time.perf_counter()
    with tempfile.TemporaryDirectory() as output_directory:
        episode = await run_episode(
            "val:0",
            service="python://platoon_textcraft.env:TextCraftSynthEnvironment",
            harness="platoon-codeact",
            harness_options={
                "prompt_builder": "platoon_textcraft.prompts:TextCraftPromptBuilder",
                "prompt_builder_options": {"synth": True, "variant": "depth_aware"},
                "subagent_budget": "fixed",
            },
            agents={"max_depth": 2, "budget": "depth_aware", "child_grading": "env"},
            policy=policy,
            max_steps=1000,
            output_dir=output_directory,
        )
        seconds = time.perf_counter() - start_time - policy.sampling_seconds
    assert not policy.remaining, (len(policy.remaining), episode.outcome)
    return seconds


async def main() -> None:
    print(json.dumps([await time_episode(replies) for replies in json.load(sys.stdin)]))


if __name__ == "__main__":
    asyncio.run(main())
