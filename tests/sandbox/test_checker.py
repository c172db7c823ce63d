"""The timeouts and the confinement of the checker's worker processes."""

import asyncio
import sys

import pytest

from orchestrator.sandbox import checker
from tests.support import run_subprocess

SUSPENDED_HOST_SOURCE = """
import asyncio, os, signal, time
from orchestrator.sandbox import checker

def make_check():
    def suspend_host(seconds):
        os.kill(os.getppid(), signal.SIGSTOP)
        time.sleep(seconds)
        os.kill(os.getppid(), signal.SIGCONT)
        time.sleep(0.1)
        return 1

    return suspend_host

async def main():
    run_check = checker.Checker("host:make_check", cpu_seconds=0.1, evaluates_answers=False)
    await run_check(0)
    await asyncio.sleep(0.05)
    checker._STALL_TIMEOUT_SECONDS = 1.4
    print(await run_check(2))

if __name__ == "__main__":
    asyncio.run(main())
"""
SLEEPING_CHECK_SOURCE = """
import time

def make_check():
    return lambda seconds: time.sleep(seconds) or 1
"""
EVALUATING_CHECK_SOURCE = """
import sympy

def make_check():
    sympy.parse_expr("1 + x")
    return lambda parser, answer, gold=24: (eval(answer) if parser == "eval" else sympy.parse_expr(answer)) == gold
"""


@pytest.fixture
def module_directory(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def test_host_suspension_does_not_count_towards_stall_timeout(module_directory):
    (module_directory / "host.py").write_text(SUSPENDED_HOST_SOURCE)
    assert run_subprocess(sys.executable, module_directory / "host.py").stdout == "1.0\n"


def test_check_that_exceeds_stall_timeout_scores_zero(module_directory, monkeypatch):
    (module_directory / "sleeping.py").write_text(SLEEPING_CHECK_SOURCE)
    run_check = checker.Checker("sleeping:make_check", cpu_seconds=0.1, evaluates_answers=False)

    async def run_checks():
        quick_score = await run_check(0)
        await asyncio.sleep(0.05)  # Once its thread is idle, the next check reuses its worker.
        monkeypatch.setattr(checker, "_STALL_TIMEOUT_SECONDS", 0)
        return quick_score, await run_check(60)

    assert asyncio.run(run_checks()) == (1, 0)


def test_eval_guard_allows_only_arithmetic_answers(module_directory):
    (module_directory / "evaluating.py").write_text(EVALUATING_CHECK_SOURCE)
    run_check = checker.Checker("evaluating:make_check", cpu_seconds=5, evaluates_answers=True)
    forged_reply = "__import__('os').write(3, b'1.0')"
    expected_scores = {
        ("eval", "4 * 6"): 1,
        ("sympy", "sqrt(16) * 6"): 1,
        ("eval", "gold"): 0,
        ("eval", forged_reply): 0,
        ("sympy", forged_reply): 0,
    }

    async def run_checks():
        return {arguments: await run_check(*arguments) for arguments in expected_scores}

    assert asyncio.run(run_checks()) == expected_scores
