"""Adapts a user's ordinary class to `Family`, as in examples/stockroom.py.

An instance is the environment state of one tree. A row's columns are its constructor's arguments, and its public
methods are the tools.
"""

import inspect
import itertools
import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from pydantic import ConfigDict, ValidationError, validate_call
from pydantic_core import to_jsonable_python

from orchestrator.config import SourceConfig
from orchestrator.errors import ToolError, UsageError
from orchestrator.tasks.columns import QUESTION_COLUMNS, Row, format_row_error, get_row_level, parse_nested
from orchestrator.tasks.family_calls import maybe_await
from orchestrator.tasks.files import has_rows, load_split, split_parts
from orchestrator.tasks.gold_parameters import build_gold_placeholders
from orchestrator.tasks.protocol import Answer, Episode, Family, Question
from orchestrator.types import JsonValue, Task

type _Method = Callable[..., Any]

_MAX_GENERATED_TASKS = 100_000
"""The limit on the rows read from the class's `tasks()`, which may be infinite."""
_NON_TOOL_METHODS = ("tasks", "score", "solution", "close")
_RESERVED_CELL_NAMES = ("finish", "launch_subagent", "ask", "context", "asyncio")
_validate_arguments = validate_call(config=ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True))


class _InstanceEpisode(Question):
    """The root episode of one instance of the user's class."""

    def __init__(self, instance: Any, score_method: _Method, tool_methods: Mapping[str, _Method]) -> None:
        super().__init__(
            goal=instance.goal,
            check=partial(_score_answer, score_method, instance),
            tools={name: partial(_call_tool, method, instance) for name, method in tool_methods.items()},
            context=getattr(instance, "context", None),
        )
        self.instance = instance

    def close(self) -> None:
        if hasattr(self.instance, "close"):
            self.instance.close()


class _CallRecorder:
    """Records the tool calls of `solution()`, except those that one tool makes to another."""

    def __init__(self) -> None:
        self.calls: list[tuple[str, list[JsonValue]]] = []
        self._depth = 0

    def record_call(self, name: str, tool: _Method, /, *args: Any, **kwargs: Any) -> Any:
        if self._depth == 0:
            bound_arguments = inspect.signature(tool).bind(*args, **kwargs)
            bound_arguments.apply_defaults()
            self.calls.append((name, to_jsonable_python(bound_arguments.args)))
        self._depth += 1
        try:
            return tool(*args, **kwargs)
        finally:
            self._depth -= 1


class UserClassFamily(Family):
    def __init__(self, name: str, user_class: Any, config: SourceConfig) -> None:
        self.name = name
        self._user_class = user_class
        self._options = config.options

        methods = dict(inspect.getmembers(user_class, inspect.isfunction))
        if "score" not in methods:
            raise UsageError(f"{user_class.__name__} needs a method score(self, answer)")
        tool_methods = _select_tool_methods(user_class, methods)
        self._tool_methods = {tool_name: _validate_arguments(method) for tool_name, method in tool_methods.items()}
        self._score_method = _validate_arguments(methods["score"])
        self._init_method = _validate_arguments(methods.get("__init__", lambda self: None))
        self.tool_guide = "\n".join(
            [inspect.getdoc(user_class) or "", *map(_describe_tool, tool_methods.values())]
        ).strip()

        self._parameters = inspect.signature(user_class).parameters
        for option in config.options:
            if option not in self._parameters:
                raise UsageError(f"tasks.options.{option}: {user_class.__name__} takes no such argument")

        if has_rows(config):
            self.train, self.heldout = load_split(config, self._parse_row)
        elif hasattr(user_class, "tasks") and config.generated:
            rows = itertools.islice(user_class.tasks(), min(config.generated, _MAX_GENERATED_TASKS))
            part = (f"{user_class.__name__}.tasks", enumerate(rows, 1))
            self.train, self.heldout = split_parts(config, self._parse_row, train_parts=[part], heldout_parts=[])

    def start(self, task: Task) -> Episode:
        return self._create_episode(task.data)

    def reference(self, task: Task) -> Answer | None:
        """Run the class's `solution()`, and return its result with the tool calls that it made."""
        if not hasattr(self._user_class, "solution"):
            return None
        episode = self._create_episode(task.data)
        instance = episode.instance
        recorder = _CallRecorder()
        for name in self._tool_methods:
            setattr(instance, name, partial(recorder.record_call, name, getattr(instance, name)))
        try:
            return Answer(to_jsonable_python(instance.solution()), recorder.calls)
        finally:
            episode.close()

    def pose(self, goal: str, context: JsonValue) -> Episode:
        """Construct an instance from `context`, a JSON object of arguments that may omit the gold answer."""
        context_row = parse_nested(context)
        if not isinstance(context_row, dict):
            context_row = {}
        row = dict.fromkeys(QUESTION_COLUMNS, goal) | context_row
        try:
            arguments = self._build_arguments({name.lower(): value for name, value in row.items()})
            episode = self._create_episode(build_gold_placeholders(self._user_class) | arguments)
        except ValueError as error:
            cause = format_row_error(error, context_row or ["nothing"])
            raise UsageError(f"the context must be {self._user_class.__name__}'s arguments as JSON: {cause}") from error
        if goal:
            episode.goal = goal
        return episode

    def _parse_row(self, task_id: str, row: Row) -> Task:
        """Construct an instance once, to validate the row and to read its goal."""
        arguments = self._build_arguments(row)
        episode = self._create_episode(arguments)
        episode.close()
        key = json.dumps(arguments, sort_keys=True, default=str)
        return Task(task_id, self.name, get_row_level(row), episode.goal, arguments, key)

    def _build_arguments(self, row: Row) -> dict[str, Any]:
        """Return the constructor's arguments: `tasks.options`, overridden by the columns named as its parameters."""
        arguments = dict(self._options)
        for name, parameter in self._parameters.items():
            if name.lower() in row:
                value = row[name.lower()]
                arguments[name] = value if parameter.annotation in (str, "str") else parse_nested(value)
        return arguments

    def _create_episode(self, arguments: dict[str, Any]) -> _InstanceEpisode:
        instance = self._user_class.__new__(self._user_class)
        self._init_method(instance, **arguments)
        if not isinstance(getattr(instance, "goal", None), str):
            raise UsageError(f"{self._user_class.__name__}.__init__ must set self.goal to the task's text")
        return _InstanceEpisode(instance, self._score_method, self._tool_methods)


def _select_tool_methods(user_class: type, methods: Mapping[str, _Method]) -> dict[str, _Method]:
    tool_methods = {
        name: method for name, method in methods.items() if not name.startswith("_") and name not in _NON_TOOL_METHODS
    }
    for name in tool_methods:
        if name in _RESERVED_CELL_NAMES:
            raise UsageError(f"{user_class.__name__}.{name}: the name {name} is reserved in cells; rename the method")
    return tool_methods


def _describe_tool(method: _Method) -> str:
    """Return a tool's line in the tool guide: its signature without `self`, and its docstring."""
    signature = inspect.signature(method)
    signature = signature.replace(parameters=list(signature.parameters.values())[1:])
    docstring = " ".join((inspect.getdoc(method) or "").split())
    return f"{method.__name__}{signature}: {docstring}".removesuffix(": ")


async def _call_tool(method: _Method, instance: Any, /, *args: JsonValue, **kwargs: JsonValue) -> JsonValue:
    """Call `method`. The message of a `ValueError` that it raises is shown to the policy as it is."""
    try:
        result = await maybe_await(method(instance, *args, **kwargs))
    except ValidationError:
        raise
    except ValueError as error:
        raise ToolError(str(error)) from error
    return to_jsonable_python(result)


async def _score_answer(score_method: _Method, instance: Any, value: JsonValue) -> float:
    """Score `value`. An answer that fails the validation of the method's parameter type scores 0."""
    try:
        return float(await maybe_await(score_method(instance, value)))
    except ValueError:
        return 0.0
