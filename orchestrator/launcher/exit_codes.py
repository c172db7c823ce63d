"""Converts expected errors to a short message and an exit code."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator

from orchestrator.errors import FatalError, Outage, UsageError, mask_credentials
from orchestrator.runtime.terminal_text import sanitize_lines
from skills.errors import LibraryError, SkillNotFoundError

_FAILURE_EXIT_CODE = 1
_USAGE_EXIT_CODE = 2
_OUT_OF_MEMORY_MESSAGE = re.compile("out of memory|can't allocate memory")


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    """Print an expected error without a traceback, and exit with 2 for invalid input and with 1 otherwise."""
    # The libraries' progress bars and warnings would corrupt the live display.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        yield
    except (UsageError, LibraryError, Outage, FatalError, OSError) as error:
        print(sanitize_lines(mask_credentials(f"error: {error}")), file=sys.stderr)
        is_usage_error = isinstance(error, UsageError | LibraryError) and not isinstance(error, SkillNotFoundError)
        sys.exit(_USAGE_EXIT_CODE if is_usage_error else _FAILURE_EXIT_CODE)
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError) or _OUT_OF_MEMORY_MESSAGE.search(str(error))):
            raise
        advice = "lower update.micro_batch_tokens, sampler.cache_tokens or limits.context_tokens, or train a LoRA"
        print(f"error: out of memory; {advice}", file=sys.stderr)
        sys.exit(_FAILURE_EXIT_CODE)
