"""Finds the SKILL.md files under a directory. Symbolic links are followed, and each directory is visited once."""

from collections import deque
from pathlib import Path

from skills.errors import LibraryError

SKILL_FILE = "SKILL.md"


def is_skill_file(path: Path) -> bool:
    return path.name.upper() == SKILL_FILE.upper()


def find_skill_files(root: Path) -> tuple[list[Path], list[str]]:
    """Return the files in sorted order, and a note for each link that may lead to skills and was not followed."""
    files: list[Path] = []
    notes: list[str] = []
    visited: set[Path] = set()
    pending = deque([(root, False)])
    while pending:
        directory, is_inside_skill = pending.popleft()
        resolved = directory.resolve()
        if resolved in visited:
            continue
        visited.add(resolved)
        entries = sorted(directory.iterdir())
        skill_files = [entry for entry in entries if is_skill_file(entry) and not entry.is_dir()]
        files += [_require_readable(file, root) for file in skill_files]
        is_inside_skill = is_inside_skill or bool(skill_files)
        for entry in entries:
            if not entry.is_symlink():
                if entry.is_dir():
                    pending.appendleft((entry, is_inside_skill))  # Visit it before any link to it.
            elif not entry.exists():
                notes.append(f"{entry} is a broken link, and was skipped")
            elif entry.is_dir():
                if reason := _get_skip_reason(entry, root, is_inside_skill):
                    notes.append(f"{entry} links to {reason}, and was skipped")
                else:
                    pending.append((entry, is_inside_skill))
    return sorted(files), notes


def _get_skip_reason(link: Path, root: Path, is_inside_skill: bool) -> str | None:
    """Return why `link` is not followed, or None. Both kinds of link could lead to a traversal of the file system."""
    target = link.resolve()
    if any(directory.resolve().is_relative_to(target) for directory in (root, link.parent)):
        return "one of its parent directories"
    if is_inside_skill and not target.is_relative_to(root.resolve()) and not (target / SKILL_FILE).exists():
        return "a directory that is not a skill"
    return None


def _require_readable(file: Path, root: Path) -> Path:
    """Return `file` if it is safe to read. A link in a downloaded tree must not import an unrelated local file."""
    if not file.is_file():
        raise LibraryError(f"{file} is a broken link or not a regular file")
    target = file.resolve()
    is_in_tree = any(target.is_relative_to(directory.resolve()) for directory in (root, file.parent))
    if not (is_in_tree or is_skill_file(target)):
        raise LibraryError(f"{file} is a link to a file outside {root} that is not named {SKILL_FILE}")
    return file
