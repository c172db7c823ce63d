"""Removes control characters, so that text from a model or a file cannot inject terminal escape sequences."""

_TAB_WIDTH = 4


def sanitize_text(text: str) -> str:
    """Return `text` with each non-printable character, including line breaks, replaced by a space."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else " " for character in text)


def sanitize_lines(text: str) -> str:
    """Apply `sanitize_text` to each line of `text`, keeping its line breaks and indentation."""
    return "\n".join(map(sanitize_text, text.expandtabs(_TAB_WIDTH).splitlines()))
