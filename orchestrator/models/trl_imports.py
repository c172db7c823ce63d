"""Suppresses the side effects of importing TRL. Every import of TRL is inside `guard_trl_import`."""

import contextlib
import sys
from collections.abc import Iterator

from skills.imports import hide_package


@contextlib.contextmanager
def guard_trl_import() -> Iterator[None]:
    """Keep the imports in the block from writing to standard output and from importing vLLM.

    TRL imports a module of transformers that prints a notice under WANDB_MODE=offline, and standard output may be a
    command's JSON. Importing vLLM takes seconds, patches `torch.compile` and limits it to one thread.
    """
    with contextlib.redirect_stdout(sys.stderr), hide_package("vllm"):
        yield
