"""Runs a task's tests, whether they are a script or are written for pytest or unittest. This never runs in the host."""

import asyncio
import inspect
import os
import re
import sys
import types
from pathlib import Path
from typing import Any

_FILENAME = "/test_solution.py"
_PYTEST_OPTIONS = ("--quiet", "--exitfirst", "--tb=no", "--assert=plain", "--capture=sys", "--noconftest")
_DISABLED_PLUGINS = ("cacheprovider", "faulthandler", "logging")
"""They write files."""
_NO_TESTS_EXIT_CODE = 5
"""`unittest.main` exits with it when all tests are written for pytest."""


def run_suite(module: types.ModuleType, source: str, defines_tests: bool) -> bool:
    """Run `source` as the script `module`, then collect and run the tests that it defines."""
    if defines_tests or "pytest" in source:
        import pytest

        pytest_main = pytest.main
        pytest.main = lambda *_, **__: 0  # The tests are collected below.
    unittest_results = _record_unittest_results() if "unittest" in source else {}
    module.__file__ = _FILENAME
    try:
        exec(compile(source, _FILENAME, "exec"), vars(module))
    except SystemExit as error:
        if error.code not in (None, 0, _NO_TESTS_EXIT_CODE):
            return False
    if not all(unittest_results.values()):
        return False
    if not defines_tests:
        return True
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    os.chdir = lambda path: None  # pytest restores the working directory, which a confined process cannot set.
    options = [*_PYTEST_OPTIONS, *(f"-pno:{name}" for name in _DISABLED_PLUGINS)]
    status = pytest_main(options, [_make_pytest_plugin(module, source, set(unittest_results))])
    return status in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED) and all(unittest_results.values())


def _record_unittest_results() -> dict[tuple[type, str], bool]:
    """Return a dict that will hold whether each test passed, because a script can ignore its runner's result."""
    import unittest

    results: dict[tuple[type, str], bool] = {}
    run_test_case = unittest.TestCase.run
    run_test_suite = unittest.TestSuite.run

    def run_and_record(test: Any, result: Any = None) -> Any:
        result = run_test_case(test, result)
        if isinstance(result, unittest.TestResult):  # Otherwise pytest is the runner.
            key = (type(test), test._testMethodName)
            results[key] = results.get(key, True) and result.wasSuccessful()
        return result

    def run_suite_and_record(suite: Any, result: Any, debug: bool = False) -> Any:
        run_test_suite(suite, result, debug)
        if not result.wasSuccessful():  # `setUpClass` can fail outside any test.
            results[type(suite), ""] = False
        return result

    unittest.TestCase.run = run_and_record  # type: ignore[assignment]
    unittest.TestSuite.run = run_suite_and_record  # type: ignore[assignment]
    return results


def _make_pytest_plugin(module: types.ModuleType, source: str, completed_tests: set[tuple[type, str]]) -> object:
    import pytest

    class LoadedModule(pytest.Module):
        def _getobj(self) -> types.ModuleType:
            return module

    def is_pending_test(item: Any) -> bool:
        """Exclude tests that unittest ran, and helpers such as `test_case(text, expected)` that the script calls."""
        is_called = len(re.findall(rf"\b{re.escape(item.originalname)}\(", source)) > 1
        is_helper = item.cls is None and is_called and item.function.__code__.co_argcount and not item.own_markers
        return not is_helper and (item.cls, item.originalname) not in completed_tests

    class Plugin:
        def pytest_collection(self, session: Any) -> bool:
            collector = LoadedModule.from_parent(session, path=Path(_FILENAME))
            session.items = list(filter(is_pending_test, session.genitems(collector)))
            session.testscollected = len(session.items)
            return True

        def pytest_pyfunc_call(self, pyfuncitem: Any) -> bool | None:
            if not inspect.iscoroutinefunction(pyfuncitem.obj):
                return None
            names = inspect.signature(pyfuncitem.obj).parameters
            asyncio.run(pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in names}))
            return True

    sys.argv = ["pytest"]
    return Plugin()
