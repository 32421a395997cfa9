"""A launcher keeps its hosts' faults in step with its own."""

import asyncio
from types import SimpleNamespace

import pytest

from vclust.config.networks import sets_without_networks
from vclust.launcher.faults import network
from vclust.model.errors import Cause, VclustError
from vclust.model.hosts.placement import Placement, Slot
from vclust.model.net.fault import NetFault
from vclust.protocol.net_calls import AddFault, HealFaults, ShowFaults

CUT = NetFault("partition", ((0,), (1,)))


class Launcher:
    """It has a rank on each of two hosts. One that is `silent` obeys, and its answer is lost."""

    def __init__(self):
        self.placement = Placement(Slot("tiny", host, 1, 1, ()) for host in "ab")
        self.links = SimpleNamespace(ask=self._ask)
        self.net = network.NetFaults(self)
        self.orders, self.events, self.silent = {}, [], set()
        self.is_open = asyncio.Event()
        self.is_open.set()

    async def _ask(self, call, doing, reporter):
        await self.is_open.wait()
        self.orders[host := self.placement.host(call.ranks[0])] = call
        if host in self.silent:
            raise VclustError(f"{host} is silent.", cause=Cause.HOST)

    async def record(self, text):
        self.events.append(text)

    async def call(self, call):
        return await self.net.answer(call, lambda _: None)


def test_a_host_that_does_not_confirm_is_named_until_it_has_caught_up(monkeypatch):
    async def scenario():
        launcher = Launcher()
        launcher.silent.add("b")
        with pytest.raises(VclustError, match=r"b is silent\. The change was undone") as raised:
            await launcher.call(AddFault(CUT))
        assert raised.value.cause is Cause.HOST
        shown = await launcher.call(ShowFaults())
        assert (shown.faults, shown.hosts_behind, launcher.events) == ((), ("b",), [])
        assert launcher.orders["a"].faults == ()
        launcher.silent.clear()
        async with asyncio.timeout(30):
            while (await launcher.call(ShowFaults())).hosts_behind:
                await asyncio.sleep(0)
        assert launcher.orders["b"].faults == ()

    monkeypatch.setattr(network, "_RETRY_SECONDS", 0.01)
    asyncio.run(scenario())


def test_a_change_is_seen_through_when_its_client_leaves():
    async def scenario():
        launcher = Launcher()
        launcher.is_open.clear()
        call = asyncio.create_task(launcher.call(AddFault(CUT)))
        while not launcher.net.faults:
            await asyncio.sleep(0)
        call.cancel()
        launcher.is_open.set()
        await asyncio.wait([call])
        assert [it.faults for it in launcher.orders.values()] == [launcher.net.faults] * 2
        assert launcher.events == ["network fault 1: partition vm0 | vm1"]

    asyncio.run(scenario())


def test_a_fault_that_a_rewind_has_taken_away_heals_no_other():
    async def scenario():
        launcher = Launcher()
        await launcher.net.put_back(())
        assert not launcher.orders
        gone = await launcher.call(AddFault(CUT))
        await launcher.net.put_back(())
        assert (launcher.orders["b"].faults, launcher.orders["b"].restarts) == ((), 1)
        new = await launcher.call(AddFault(CUT))
        await launcher.call(HealFaults(token=gone.token))
        assert launcher.net.faults == (new,)
        restored = Launcher()
        restored.net.faults = (new,)
        assert (await restored.call(AddFault(CUT))).number == 3

    asyncio.run(scenario())


def test_the_sets_to_name_are_those_without_networks(tmp_path):
    assert sets_without_networks(tmp_path) == []
    (tmp_path / "networks.yaml").write_text("fast: {type: ethernet}")
    sets = "default: {networks: [fast], default: true}\nslow: {networks: []}"
    (tmp_path / "resources.yaml").write_text(sets)
    assert sets_without_networks(tmp_path) == ["slow"]
