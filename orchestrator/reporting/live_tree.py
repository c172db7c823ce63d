"""Displays a tree on stderr while it is generated: redrawn on a terminal, and as one line per event elsewhere."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from rich.console import Console
from rich.live import Live
from rich.text import Text

from orchestrator.agent.replies import ReplyParser
from orchestrator.reporting.node_names import format_node_name
from orchestrator.rollout.node import ProgressCallback
from orchestrator.runtime.terminal_text import sanitize_text
from orchestrator.types import NodePath, Step

_MAX_EXCERPT_CHARS = 160
_LINES_PER_NODE = 2
"""A node is displayed as its goal and its latest step."""


@contextlib.contextmanager
def display_live_tree() -> Iterator[ProgressCallback]:
    """Yield a callback that displays the start of each node and each of its steps."""
    console = Console(stderr=True, highlight=False)
    lines_by_path: dict[NodePath, list[Text]] = {}

    def on_progress(path: NodePath, goal: str, step: Step | None) -> None:
        line = _format_event(path, goal, step)
        goal_lines = lines_by_path.get(path, [])[:1]
        lines_by_path[path] = [*goal_lines, line]
        if not console.is_terminal:
            console.print(line, soft_wrap=True)

    if console.is_terminal:
        with Live(get_renderable=lambda: _render_tree(lines_by_path, console.height), console=console):
            yield on_progress
    else:
        yield on_progress


def _render_tree(lines_by_path: Mapping[NodePath, Sequence[Text]], screen_height: int) -> Text:
    """Join the lines of the nodes in path order. The deepest nodes are omitted if the screen is too small."""
    max_nodes = max(1, screen_height // _LINES_PER_NODE - 1)
    paths_by_depth = sorted(lines_by_path, key=len)
    lines = [line for path in sorted(paths_by_depth[:max_nodes]) for line in lines_by_path[path]]
    if omitted_paths := paths_by_depth[max_nodes:]:
        lines.append(Text(f"and {len(omitted_paths)} more nodes", "dim"))
    return Text("\n", no_wrap=True, overflow="ellipsis").join(lines)


def _format_event(path: NodePath, goal: str, step: Step | None) -> Text:
    prefix = "  " * len(path) + format_node_name(path)
    if step is None:
        return Text.assemble(f"{prefix}: ", (_format_excerpt(goal), "bold"))
    cell = ReplyParser().find_closed_cell(step.reply)
    code = _format_excerpt(cell.code if cell else step.reply)
    output_style = "red" if step.raised else "dim"
    return Text.assemble(f"{prefix} > ", (code, "cyan"), (f"  {_format_excerpt(step.output)}", output_style))


def _format_excerpt(text: str) -> str:
    line = sanitize_text(" ".join(text[: 2 * _MAX_EXCERPT_CHARS].split()))
    return line if len(line) <= _MAX_EXCERPT_CHARS else f"{line[:_MAX_EXCERPT_CHARS]}…"
