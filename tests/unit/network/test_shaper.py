"""Faults on a switch whose clock and ports are the test's."""

import itertools
import statistics
from types import SimpleNamespace

import pytest
from hypothesis import given, settings, strategies as st

from vclust.model.net.fault import NetFault
from vclust.network import shaper as shaping
from vclust.network.rules import Rules
from vclust.network.shaper import Shaper

ARP = b"\x08\x06"
TOKENS = map(str, itertools.count())


def fault(kind, *senders, to=(), **more):
    return NetFault(kind, senders=senders, receivers=to, token=next(TOKENS), **more)


def partition(*sides, is_one_way=False):
    return fault("partition", sides=sides, is_one_way=is_one_way)


class Port:
    is_trunk, network, plugged_at = False, 0, 0

    def __init__(self, net, rank):
        self.net, self.rank, self.sender, self.got = net, rank, rank, {}

    def is_plugged_since(self, moment):
        return self.plugged_at <= moment

    def send(self, sender, frames, more_room=0):
        for frame in frames:
            number = int.from_bytes(frame[18:22])
            assert number not in self.got
            self.got[number] = self.net.now


class Net:
    """Frames are numbered from 0. Each port's `got` has their times of arrival."""

    def __init__(self, *faults):
        self.now, self.timer, self.numbers = 0, None, itertools.count()
        self.ports = [Port(self, rank) for rank in range(4)]
        self.shaper = Shaper(self)
        self.shaper.set_faults(faults)

    def time(self):
        return self.now

    def call_at(self, when, callback):
        self.timer = SimpleNamespace(when=lambda: when, cancel=lambda: None, callback=callback)
        return self.timer

    def send(self, sender, *receivers, count=1, size=100, kind=b"\x08\x00"):
        address = (b"\xff" if len(receivers) > 1 else b"\x02") * 6
        for number in itertools.islice(self.numbers, count):
            frame = (size - 4).to_bytes(4) + address + bytes(6) + kind + number.to_bytes(4)
            frame, ports = frame.ljust(size), [self.ports[it] for it in receivers]
            for port in self.shaper.intercept(self.ports[sender], frame, ports):
                port.send(sender, [frame])

    def run(self, seconds=1000):
        until = self.now + seconds
        while self.timer and self.timer.when() <= until:
            timer, self.timer = self.timer, None
            self.now = max(self.now, timer.when())
            timer.callback()
        self.now = until
        return [port.got for port in self.ports]


def test_a_partition_cuts_broadcasts_too_and_spares_those_that_it_does_not_name():
    net = Net(partition((0,), (1, 2)))
    net.send(0, 1, 2, 3, kind=ARP)
    net.send(1, 0, 2, 3)
    net.send(3, 0, 1, 2)
    assert [sorted(it) for it in net.run()] == [[2], [2], [1, 2], [0, 1]]


def test_address_resolution_passes_all_but_a_two_way_partition():
    net = Net(
        partition((0,), (1,), is_one_way=True),
        fault("loss", 0, percent=100),
        fault("delay", 0, delay=5),
    )
    net.send(0, 1, 2)
    net.send(0, 1, 2, kind=ARP)
    net.send(1, 0)
    assert net.run() == [{2: 0}, {1: 0}, {1: 0}, {}]


def test_the_newest_delay_of_a_link_holds_and_only_one_way():
    net = Net(fault("delay", 0, delay=1), fault("delay", 0, to=(2,), delay=0.25))
    net.send(0, 1, 2)
    net.send(1, 0)
    assert net.run() == [{1: 0}, {0: 1}, {0: 0.25}, {}]


def test_jitter_is_even_about_the_delay():
    net = Net(fault("delay", 0, delay=0.1, jitter=0.02, seed=1))
    net.send(0, 1, count=2000)
    times = net.run()[1].values()
    assert (min(times), statistics.mean(times), max(times)) == pytest.approx(
        (0.08, 0.1, 0.12), 0.01
    )


def test_a_seed_repeats_a_links_losses_whatever_else_happens():
    def survivors(net, disturb=lambda: None):
        first, net.ports[1].got = next(net.numbers) + 1, {}
        for _ in range(4):
            net.send(0, 1, count=1000)
            numbers, net.numbers = net.numbers, itertools.count(10**6 + next(spare))
            disturb()
            net.numbers = numbers
        return [it - first for it in net.run()[1] if it < 10**6]

    def disturb():
        busy.send(0, 2, count=7)
        busy.send(0, 1, 2, count=3)
        busy.shaper.set_faults([loss, fault("rate", 0, to=(1,), rate=10**11)])

    loss, spare = fault("loss", 0, percent=25, seed=7), itertools.count(0, 100)
    quiet, busy = Net(loss), Net(loss)
    expected = survivors(quiet)
    assert len(expected) == pytest.approx(3000, 0.03)
    assert sorted(survivors(busy, disturb)) == expected
    assert survivors(Net(fault("loss", 0, percent=25, seed=8))) != expected
    assert survivors(quiet) != expected
    quiet.shaper.restart_draws()
    assert survivors(quiet) == expected


@pytest.mark.parametrize(("to", "each"), [((), 500), ((1, 2), 1000)])
def test_a_rate_is_the_senders_or_with_receivers_each_links(to, each):
    net = Net(fault("rate", 0, to=to, rate=8 * 10**6))
    for turn in range(2000):
        for receiver in (1, 2) if turn % 2 else (2, 1):
            net.send(0, receiver, size=1000)
        net.run(0.00049)
    assert sum(len(it) for it in net.run(0)) == pytest.approx(2 * each * 0.98, 0.01)
    assert max(at for got in net.run() for at in got.values()) == pytest.approx(0.98 + 0.5, 0.01)


def test_frames_that_find_no_room_take_none_of_the_rate():
    net = Net(fault("rate", 0, rate=8 * 10**9))
    for _ in range(10):
        net.send(0, 1, count=500, size=50_000)
        net.run(0.01)
    assert len(net.run(0)[1]) == pytest.approx(2000, 0.01)


def test_a_change_holds_for_frames_that_wait():
    net = Net(fault("delay", 0, delay=10))
    net.send(0, 1, 2, 3, count=2)
    net.run(1)
    net.shaper.set_faults([partition((0,), (1,)), fault("delay", 0, to=(2,), delay=3)])
    assert [list(it.items()) for it in net.run()] == [[], [], [(0, 3), (1, 3)], [(0, 1), (1, 1)]]


@pytest.mark.parametrize("slow", [fault("delay", 0, delay=1), fault("rate", 0, rate=1000)])
def test_a_new_qemu_gets_nothing_that_was_held_for_the_old(slow):
    net = Net(slow)
    net.send(0, 1, 2)
    net.run(0.5)
    net.ports[1].plugged_at = net.now
    net.send(0, 1, 2)
    assert [sorted(it) for it in net.run()] == [[], [1], [0, 1], []]


def test_what_is_held_is_bounded_for_each_link_and_in_all():
    net, size = Net(fault("delay", 0, 1, delay=1)), (64 << 10) - shaping.OVERHEAD
    net.send(0, 1, count=300, size=size)
    assert net.shaper.held == 16 << 20
    net.send(0, 2, 3, count=300, size=size)
    net.send(1, 0, 2, 3, count=300, size=size)
    assert net.shaper.held == 64 << 20
    assert sum(map(len, net.run())) == 1024


RANKS = st.sets(st.integers(0, 3), min_size=1).map(sorted).map(tuple)
AMOUNTS = st.sampled_from(
    [
        ("delay", {"delay": 0.5}),
        ("delay", {"delay": 1, "jitter": 1}),
        ("loss", {"percent": 50}),
        ("rate", {"rate": 2000}),
    ]
)
FAULTS = st.builds(
    lambda amount, senders, to: fault(amount[0], *senders, to=to, **amount[1]),
    AMOUNTS,
    RANKS,
    st.just(()) | RANKS,
)
PARTITIONS = st.builds(
    lambda ranks, one_way: partition((ranks[0],), (*ranks[1:3],), is_one_way=one_way),
    st.permutations(range(4)),
    st.booleans(),
)


@settings(max_examples=60)
@given(st.lists(st.lists(FAULTS | PARTITIONS, max_size=3), max_size=5))
def test_through_any_changes_no_frame_crosses_a_cut_comes_twice_or_stays(changes):
    net, senders = Net(), []
    for faults in [*changes, []]:
        before = [set(it) for it in net.run(0)]
        net.shaper.set_faults(faults)
        for sender in range(4):
            net.send(sender, *(it for it in range(4) if it != sender), count=2)
            senders += [sender] * 2
        for receiver, got in enumerate(net.run(0.3)):
            for number in got.keys() - before[receiver]:
                assert not Rules(faults).of_link(senders[number], receiver).is_cut
    assert net.shaper.held == 0


@given(FAULTS, FAULTS)
def test_a_fault_that_is_shown_as_overridden_has_no_effect(earlier, later):
    def effects(*faults):
        rules, links = Rules(faults), itertools.permutations(range(4), 2)
        return [(rules.of_card(a), rules.of_link(a, b)) for a, b in links]

    assert later.overrides(later)
    assert not later.overrides(earlier) or effects(earlier, later) == effects(later)
