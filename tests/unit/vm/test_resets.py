"""Guests that reset while they boot. A long burst is too rare to provoke in QEMU."""

import asyncio
from itertools import count
from types import SimpleNamespace

import pytest

from vclust.model.errors import VclustError
from vclust.vm.boot import method


def boot(monkeypatch, resets, seconds_apart):
    seen = count(1)
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(method, "time", clock)

    async def greet():
        if next(seen) <= resets:
            clock.now += seconds_apart
            raise method.Reset(None)
        return "up"

    return asyncio.run(method.across_resets(SimpleNamespace(watch=lambda work: work), greet))


def test_a_burst_of_resets_is_one_reboot(monkeypatch):
    assert boot(monkeypatch, 40, 0.05) == "up"


@pytest.mark.parametrize("seconds_apart", [0.05, 4])
def test_resets_that_go_on_are_given_up(monkeypatch, seconds_apart):
    with pytest.raises(VclustError, match="again and again"):
        boot(monkeypatch, 1000, seconds_apart)
