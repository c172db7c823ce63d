"""Converts chat messages, in OpenAI's or ShareGPT's format, to the text of a prompt and of its completion."""

from typing import Any

_ROLE_ALIASES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_message, value))


def render_prompt(messages: list[dict[str, Any]]) -> str:
    """Join every message before the final assistant turn. Roles are labelled only in a multi-turn dialogue."""
    turns = [(_get_role(message), _get_text(message)) for message in messages]
    while turns and turns[-1][0] == "assistant":
        turns.pop()
    if all(role in ("system", "user") for role, _ in turns):
        return "\n\n".join(text for _, text in turns if text.strip())
    return "\n\n".join(f"{role.capitalize()}: {text}" for role, text in turns)


def get_completion(messages: list[dict[str, Any]]) -> str | None:
    """Return the text of the last message, if it is the assistant's."""
    return _get_text(messages[-1]) if _get_role(messages[-1]) == "assistant" else None


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and (value.keys() >= {"role", "content"} or value.keys() >= {"from", "value"})


def _get_role(message: dict[str, Any]) -> str:
    role = str(message.get("role") or message.get("from")).lower()
    return _ROLE_ALIASES.get(role, role)


def _get_text(message: dict[str, Any]) -> str:
    content = message.get("content") or message.get("value") or ""
    texts = []
    for part in content if isinstance(content, list) else [content]:
        text = part.get("text") if isinstance(part, dict) else part
        if not isinstance(text, str):
            raise ValueError("a chat message has content that is not text, such as an image")
        texts.append(text)
    return "\n".join(texts)
