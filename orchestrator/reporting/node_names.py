"""Names a node by its path, in the same way in every view of a tree."""

from orchestrator.types import NodePath


def format_node_name(path: NodePath) -> str:
    """Return `root` for the root, and `root.0.2` for the third child of its first child."""
    return ".".join(["root", *map(str, path)])
