import os
import signal

import pytest

from orchestrator.runtime import signals


def test_sigterm_that_the_launcher_forwards_is_not_counted_twice():
    deferred_stop = signals.DeferredStop(launcher_pid=os.getppid())
    with deferred_stop.defer_signals(lambda: None):
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
    assert deferred_stop.signal_number == signal.SIGTERM


@pytest.mark.parametrize("has_launcher", [False, True])
def test_second_sigterm_exits_immediately(has_launcher, monkeypatch):
    if has_launcher:
        monkeypatch.setattr(signals, "_DUPLICATE_SECONDS", 0)
    deferred_stop = signals.DeferredStop(launcher_pid=os.getppid() if has_launcher else None)
    with deferred_stop.defer_signals(lambda: None):
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(SystemExit, match="143"):
            signal.raise_signal(signal.SIGTERM)
