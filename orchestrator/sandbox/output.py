"""Formats what a policy reads of a cell: its truncated output, and its error with a hint at the fix."""

import io
import re
from collections.abc import Sequence

_CUT_MARKER = "\n[output cut]\n"
_REPR_ADDRESS = re.compile(r" at (0x[0-9a-f]{6,16}\b(?=.{0,200}>)|(?<=\) at )0x[0-9A-F]{6,16}\b)")
"""As in `<function f at 0x…>`, `<code object f at 0x…, line 1>` and numpy's `Generator(PCG64) at 0x…`."""
_MAX_ADDRESS_DISTANCE = 1 << 32
_HINT_RESERVE_CHARS = 150
_MAX_HINT_SEARCH_CHARS = 1000
AWAIT_HINT = "write `await launch_subagent(...)`, or `await asyncio.gather(...)` for several"
STDIN_HINT = "a cell has no standard input: put the values in the code, or set sys.stdin = io.StringIO(text)"
_HINTS = {
    r"^(TypeError|AttributeError): .*'(coroutine|_GatheringFuture)'": AWAIT_HINT,
    r"^TypeError: .*(can't be awaited|can't be used in 'await')": "call it without `await`",
    r"^SyntaxError: 'return' outside function": "call finish(value) to return a value",
    r"^OperationalError: unable to open database": 'a cell has no files: use sqlite3.connect(":memory:")',
    r"^PermissionError: ": "a cell has no files, network or processes",
}


def shorten_text(text: str, char_limit: int) -> str:
    """Keep the first and the last `char_limit / 2` characters. Shortening twice gives the same text."""
    if len(text) <= char_limit:
        return text
    head_length = char_limit // 2
    return text[:head_length] + _CUT_MARKER + text[head_length - char_limit :]


def format_error(message: str, packages: Sequence[str], char_limit: int) -> str:
    """Add the fix to a `Type: text` message, and shorten it to fit in the end of an output of `char_limit`."""
    message_start = message[:_MAX_HINT_SEARCH_CHARS]
    hint = next((hint for pattern, hint in _HINTS.items() if re.search(pattern, message_start)), "")
    if message.startswith("ModuleNotFoundError: "):
        hint = f"the only packages are {', '.join(packages)}" if packages else "no package is available"
    message = shorten_text(message, max(1, char_limit // 2 - _HINT_RESERVE_CHARS, char_limit // 4))
    return f"{message}; {hint}" if hint else message


class BoundedOutput(io.TextIOBase):
    """Keeps the start and the end of what is written, so that endless printing takes no memory."""

    encoding = "utf-8"

    def __init__(self, char_limit: int) -> None:
        self._char_limit = char_limit
        self._parts: list[str] = []
        self._length = 0

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        """Do nothing, because later cells write to the same stream."""

    def write(self, text: str) -> int:
        self._parts.append(_remove_addresses(text) if " at 0x" in text else text)
        self._length += len(text) + 1
        if self._length > 4 * self._char_limit:
            self._parts = [self.get_text()]
            self._length = len(self._parts[0])
        return len(text)

    def write_line(self, text: str) -> None:
        """Write `text`, if there is any, starting on a new line."""
        if text:
            self.write(text if self.get_text()[-1:] in ("", "\n") else f"\n{text}")

    def get_text(self) -> str:
        return shorten_text("".join(self._parts), self._char_limit)

    def clear_text(self) -> None:
        self._parts.clear()
        self._length = 0


def _remove_addresses(text: str) -> str:
    """Remove this process's addresses from default reprs, because they differ from run to run."""
    # These are one object from each region that holds objects: the executable, pymalloc's arenas and malloc's heap.
    anchors = (id(type), id(object()), id(bytes(4096)))

    def replace_address(match: re.Match[str]) -> str:
        address = int(match[1], 16)
        return "" if any(abs(address - anchor) < _MAX_ADDRESS_DISTANCE for anchor in anchors) else match[0]

    return _REPR_ADDRESS.sub(replace_address, text)
