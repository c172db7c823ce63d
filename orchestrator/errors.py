"""Exception types, by the party at fault, and the masking of credentials in their messages."""

import re

_SECRET_NAME = r"[\w.-]{0,40}(?i:key|token|secret|sig|auth|code|credential|pass|pwd|jwt|bearer)[\w.-]{0,40}="
_RANDOM_VALUE = r"(?![\w-]{0,40}version=)[\w.-]{1,40}=(?=[\w%+/=.~-]{16})(?=[^&#\s]{0,64}\d)"
SECRET_PARAMETER = f"[?&;](?:{_SECRET_NAME}|{_RANDOM_VALUE})"
"""The start of a URL's query parameter that is named as a credential, or whose value looks like one."""
_SECRET_PARAMETER = re.compile(rf"({SECRET_PARAMETER})[^&#\s]+")


def mask_credentials(text: str) -> str:
    """Return `text` with the passwords and keys of its URLs masked."""
    text = re.sub(r"(?<=password=)[^&\s]+", "***", text)
    text = re.sub(r"https?://\S+", lambda url: _SECRET_PARAMETER.sub(r"\1***", url[0]), text)
    return re.sub(r"(?<=://)([^/:@\s]*):[^/\s]*@", r"\1:***@", text)


class UsageError(Exception):
    """An invalid command, setting or file. It is shown as a short message, without a traceback."""


class Outage(Exception):
    """An infrastructure failure, of the sandbox, the sampler or a task's code. The tree's outcome becomes unknown."""

    def __init__(self, component: str, detail: str) -> None:
        super().__init__(f"{component}: {detail}")
        self.component = component
        self._detail = detail

    @classmethod
    def from_text(cls, text: str) -> Outage:
        """Parse the "component: detail" text that `Tree.outage` stores."""
        return cls(*text.split(": ", 1))

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        """Support pickling, since a sweep's job sends its error to another process."""
        return Outage, (self.component, self._detail)


class ContextOverflow(Outage):
    """An endpoint refused a request because the prompt and the reply's limit exceed its model's context."""


class FatalError(Exception):
    """An unrecoverable failure, such as a dead sampler. It stops the run, which the same command resumes."""


class ToolError(Exception):
    """An invalid tool call by the policy. It is raised again inside the calling cell."""
