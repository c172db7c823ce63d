"""Escapes the control characters of a user's file, such as ANSI sequences, before they reach the terminal."""


def escape_control_characters(text: str) -> str:
    """Replace each non-printable character of `text` with its Python escape."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
