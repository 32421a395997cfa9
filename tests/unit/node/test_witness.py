"""Whether a signal has reached a process's children too."""

import os
import signal

import psutil

from vclust.node import group_signals


def test_a_signal_that_comes_while_another_is_asked_about_is_seen_once(monkeypatch):
    others = set(psutil.Process().children())

    def signal_children(number):
        for child in set(psutil.Process().children()) - others:
            os.kill(child.pid, number)

    def start(*arguments, real=group_signals.spawn.start, **options):
        signal_children(signal.SIGUSR2)
        child = real(*arguments, **options)
        signal_children(signal.SIGHUP)
        return child

    witness = group_signals.Witness()
    try:
        signal_children(signal.SIGUSR1)
        with monkeypatch.context() as patch:
            patch.setattr(group_signals.spawn, "start", start)
            assert witness.has_seen(signal.SIGUSR1)
        for expected in (True, False):
            seen = map(witness.has_seen, (signal.SIGUSR2, signal.SIGHUP))
            assert list(seen) == [expected] * 2
    finally:
        witness.close()
    assert set(psutil.Process().children()) == others
