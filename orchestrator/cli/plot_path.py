"""Resolves the `--plot` option of `r2orch compare`, which may replace an earlier plot but no other file."""

import re
from pathlib import Path

from orchestrator.errors import UsageError

_HEADER_BYTES = 2048
_MATPLOTLIB_HEADER = re.compile(
    rb"\x89PNG.*Software\0Matplotlib"
    rb"|%PDF-[\d.]+\n%\xac\xdc \xab\xba"  # Matplotlib's binary comment. A paper that includes a plot has another.
    rb"|<\?xml.*<dc:title>Matplotlib"
    rb"|(%!PS.*)?%% ?Creator: Matplotlib",
    re.DOTALL,
)
"""Matches the start of a PNG, PDF, SVG, PostScript or PGF file from Matplotlib. Other formats record no creator."""


def resolve_plot_path(path: Path) -> Path:
    """Return the file that Matplotlib writes for `path`, or raise `UsageError` if it exists and is not a plot."""
    if not path.suffix.strip("."):
        path = Path(f"{str(path).rstrip('.')}.png")
    if path.exists() and not _is_replaceable(path):
        raise UsageError(
            f"--plot: {path} exists and is not recognised as an earlier plot; delete it or name another file"
        )
    return path


def _is_replaceable(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
    return not header or bool(_MATPLOTLIB_HEADER.match(header))
