"""Two hosts' switches, with a trunk whose bytes the test carries."""

import asyncio
import socket
import struct
from contextlib import ExitStack, suppress

import pytest
from hypothesis import given, settings, strategies as st

from tests.support.ethernet import ARP_REQUEST, arp, layout_of
from tests.support.switches import Wire
from vclust.client.net import pcap
from vclust.model.net.fault import NetFault
from vclust.network.capture import CaptureBuffer
from vclust.network.forwarder import Forwarder
from vclust.network.mesh import Mesh
from vclust.network.shaper import Shaper
from vclust.network.switch import Switch
from vclust.protocol.net_calls import Captured, CaptureOrder, SetNetwork

from .test_forwarder import frame, qemu_on


def broadcast(source):
    return frame(0, source)[:4] + b"\xff" * 6 + frame(0, source)[10:]


def drained(end):
    with suppress(BlockingIOError):
        return end.recv(1 << 20, socket.MSG_DONTWAIT)
    return b""


class Hosts(ExitStack):
    """Ranks 0 and 1 are on the first host, and 2 and 3 on the second. Rank N has address N."""

    def __init__(self):
        super().__init__()
        self.loop = asyncio.new_event_loop()
        self.callback(self.loop.close)
        self.switches = [Switch(self.loop), Switch(self.loop)]
        self.callback(lambda: [port.unplug() for it in self.switches for port in [*it.ports]])
        for host, switch in enumerate(self.switches):
            Mesh(switch, layout_of("aabb"), host, lambda _: None)
        self.connect()
        self.vms = [self.plug(rank // 2, rank) for rank in range(4)]

    def connect(self):
        self.trunk = there, back = Wire(), Wire()
        back.end = self.switches[0].mesh.join(1, there)
        there.end = self.switches[1].mesh.join(0, back)

    def plug(self, host, rank):
        ours, theirs = socket.socketpair()
        self.switches[host].plug(theirs.detach(), rank)
        return self.enter_context(ours)

    def turn(self):
        self.loop.run_until_complete(asyncio.sleep(0))

    def carry(self):
        """Return what each rank has got."""
        self.turn()
        for wire in self.trunk:
            wire.carry()
        self.turn()
        return list(map(drained, self.vms))

    def set_faults(self, *faults):
        for switch in self.switches:
            switch.shaper = Shaper(self.loop)
            switch.shaper.set_faults(faults)


@pytest.fixture
def hosts():
    with Hosts() as made:
        yield made


def test_healing_delivers_a_small_senders_frames_behind_a_large_ones(hosts):
    hosts.set_faults(NetFault("delay", senders=(0, 2), delay=60))
    large = (60_000).to_bytes(4) + frame(1, 0)[4:].ljust(60_000)
    hosts.vms[1].send(broadcast(1))
    for _ in range(30):
        hosts.vms[0].sendall(large)
        for _ in range(3):
            hosts.carry()
    hosts.vms[2].send(frame(1, 2))
    assert hosts.carry()[1] == b""
    hosts.switches[0].shaper.set_faults(())
    assert b"".join(hosts.carry()[1] for _ in range(100)) == 30 * large + frame(1, 2)


def test_a_frame_is_from_its_ports_rank_whatever_its_address(hosts):
    hosts.set_faults(NetFault("partition", ((0,), (2,))))
    hosts.vms[0].send(broadcast(1))
    assert hosts.carry() == [b"", broadcast(1), b"", broadcast(1)]
    hosts.vms[1].send(broadcast(0))
    assert hosts.carry() == [broadcast(0), b"", broadcast(0), broadcast(0)]


def test_arp_for_a_placed_address_does_not_pass_a_partition(hosts):
    hosts.set_faults(NetFault("partition", ((0,), (2, 3))))
    for rank in (0, 1):
        hosts.vms[rank].send(arp(ARP_REQUEST, rank, 2))
    assert hosts.carry()[2] == arp(ARP_REQUEST, 1, 2)


def test_a_guest_that_sends_a_trunks_mark_is_unplugged(hosts):
    hosts.vms[0].send((1 << 31 | 1).to_bytes(4) + broadcast(1))
    assert hosts.carry() == [b""] * 4
    assert hosts.vms[0].recv(1, socket.MSG_DONTWAIT) == b""


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_no_frame_of_an_earlier_era_arrives(hosts, order):
    for rank in (0, 2):  # these wait in the trunk
        hosts.vms[rank].send(broadcast(rank))
    hosts.turn()
    for host in order:
        hosts.vms[2 * host].send(broadcast(2 * host))  # the second is forwarded in the old era
        if host == order[1]:
            hosts.turn()
        hosts.switches[host].begin_era(1)
        hosts.vms[2 * host : 2 * host + 2] = [hosts.plug(host, 2 * host + it) for it in range(2)]
    assert hosts.carry() == [b""] * 4
    for _ in ("on the same trunk", "on a new one"):
        hosts.vms[3].send(broadcast(3))
        assert hosts.carry() == [broadcast(3)] * 3 + [b""]
        for wire, switch in zip(hosts.trunk, hosts.switches[::-1], strict=True):
            switch.mesh.leave(wire.end)
        hosts.connect()


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(1, 3), st.integers(60, 61)), max_size=9), st.integers(1, 99))
def test_frames_are_routed_alike_however_the_stream_is_cut(sent, step):
    frames = [(to, size.to_bytes(4) + frame(to, 0)[4:].ljust(size)) for to, size in sent]
    stream, got = b"".join(it for _, it in frames), [b""] * 4
    with Hosts() as hosts:
        for rank in range(4):
            hosts.vms[rank].send(broadcast(rank))
        hosts.carry()
        for start in range(0, len(stream), step):
            hosts.vms[0].send(stream[start : start + step])
            got = list(map(bytes.__add__, got, hosts.carry()))
    assert got == [b"".join(it for to, it in frames if to == rank) for rank in range(4)]


def test_a_capture_has_each_frame_once_and_can_be_narrowed(hosts):
    def captured(index):
        return sorted(run for it in hosts.switches for _, run in it.captures[index].take().runs)

    for switch in hosts.switches:
        switch.captures = [CaptureBuffer(CaptureOrder(1, it, 9999), [0]) for it in ((), (2,))]
    greetings = list(map(broadcast, range(4)))
    others = {0: frame(2, 0), 1: frame(3, 1), 2: frame(1, 2), 3: frame(0, 3)}
    for frames in (enumerate(greetings), others.items()):
        for rank, it in frames:
            hosts.vms[rank].send(it)
        hosts.carry()
    assert captured(0) == sorted([*greetings, *others.values()])
    assert captured(1) == sorted([*greetings, others[0], others[2]])


def test_a_full_capture_counts_what_it_drops():
    buffer = CaptureBuffer(CaptureOrder(1, (), 100), ())
    for _ in range(3):
        buffer.offer(0, 0, 1, frame(1, 0) * 2)
    full, empty = buffer.take(), buffer.take()
    assert (len(full.runs), full.dropped, empty.runs, empty.dropped) == (1, 4, [], 0)


def test_records_are_in_order_though_hosts_are_read_at_different_times():
    def reading(*hosts):
        return records.of([Captured([(it, frame(1, 0)) for it in at], 0, end) for at, end in hosts])

    records = pcap.Records()
    data = reading(([1, 4], 5), ([2, 8], 9)) + reading(([6], 10), ([12], 13)) + reading()
    assert [it[0] for it in struct.iter_unpack("<4xI68x", data)] == [1, 2, 4, 6, 8, 12]


def test_a_late_order_is_ignored_and_an_era_empties_the_queues():
    async def scenario():
        forwarder, slow = Forwarder(), NetFault("delay", senders=(0,), receivers=(1,), delay=60)
        await forwarder.obey(SetNetwork([], 2, (slow,), 0, ()), lambda _: ())
        await forwarder.obey(SetNetwork([], 1, (), 0, ()), lambda _: ())
        with qemu_on(forwarder, 0) as a, qemu_on(forwarder, 1), qemu_on(forwarder, 2) as c:
            await forwarder.traffic()  # which follows the plugging
            a.send(broadcast(0))
            assert c.recv(64) == broadcast(0)
            assert await forwarder.traffic() == {0: (0, 64), 1: (0, 0), 2: (64, 0)}
            await forwarder.begin_era(1)
            assert c.recv(1) == b""
        with qemu_on(forwarder, 0) as a, qemu_on(forwarder, 1) as b:
            await forwarder.obey(SetNetwork([], 3, (), 0, ()), lambda _: ())
            a.send(frame(1, 0))
            assert b.recv(64) == frame(1, 0)

    asyncio.run(scenario())
