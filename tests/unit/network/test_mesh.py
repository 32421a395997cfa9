"""Which hosts a frame visits, and which trunks it opens."""

import pytest
from hypothesis import given, settings, strategies as st

from tests.support.ethernet import (
    ARP_REPLY,
    ARP_REQUEST,
    EVERYONE,
    arp,
    ethernet,
    layout_of,
    packet,
    solicitation,
)
from tests.support.switches import Guest, Hosts
from vclust.guest.setup.network import BLANK, mac
from vclust.model.hosts.placement import Placement, Slot
from vclust.model.stack.roster import Link, Member, Roster
from vclust.network import mesh
from vclust.network.arp import ArpDirectory
from vclust.network.layout import Layout
from vclust.network.switch import MAX_QUEUED

COUNT = 20
CONTAINER = b"\x02" * 6
WIDE = layout_of([f"n{it}" for it in range(1000)])


def spread(count):
    return Hosts([f"n{it}" for it in range(count)])


def all_but(rank):
    return set(range(COUNT)) - {rank}


@pytest.fixture
def hosts():
    return spread(COUNT)


def test_a_clones_announcement_of_its_blank_address_goes_nowhere():
    hosts = Hosts(["a", "a", "b"])
    assert hosts.send(0, ethernet(EVERYONE, mac(BLANK), 0x8035, b"")) == set()
    assert hosts.send(0, ethernet(EVERYONE, mac(0), 0x8035, b"")) == {1, 2}


def test_the_chatter_of_every_guest_reaches_each_other_once_through_a_tree():
    hosts = spread(100)
    for guest in hosts.guests:
        guest.feed(solicitation(guest.rank))
    for rank, frames in (got := hosts.settle()).items():
        assert sorted(frames) == [solicitation(it) for it in range(100) if it != rank]
    assert len(got) == 100
    assert len({frozenset(it) for it in hosts.opened}) == 99


@given(st.integers(0, 999), st.integers(0, 999))
def test_the_tree_joins_any_two_hosts(host, target):
    for _ in range(8):
        if host != target:
            hop = WIDE.next_hop(host, target)
            assert hop in WIDE.neighbours(host)
            assert host in WIDE.neighbours(hop)
            host = hop
    assert host == target


def test_a_network_has_only_its_own_hosts_and_knows_each_cards_address():
    front, back = Link("front", 0, "10.200.0.1"), Link("back", 1, "172.20.0.2")
    links = (front,), (), (front, back), (Link("back", 1, "172.20.0.3"),)
    placement = Placement(Slot("tiny", host, 1, 0, ()) for host in "abcd")
    layout = Layout(Roster(tuple(Member("tiny", (), it) for it in links)), placement, 1)
    assert layout.hosts == ["c", "d"]
    assert layout.rank_of_mac == {mac(2, 1): 2, mac(3, 0): 3}
    assert layout.rank_of_address == {bytes([172, 20, 0, 2]): 2, bytes([172, 20, 0, 3]): 3}


def test_arp_and_unicast_visit_one_host_though_nothing_has_been_learnt(hosts):
    assert hosts.send(12, packet(12, 19)) == {19}
    hosts.guests[11].feed(arp(ARP_REQUEST, 11, 17) + arp(ARP_REQUEST, 11, 18))
    assert hosts.settle() == {it: [arp(ARP_REQUEST, 11, it)] for it in (17, 18)}
    assert hosts.send(17, arp(ARP_REPLY, 17, 11)) == {11}
    assert hosts.opened == [(12, 19), (11, 17), (11, 18)]


def test_frames_for_a_vm_that_is_off_get_no_answer_and_visit_no_other_host():
    hosts = Hosts("aabbcc")
    hosts.guests[3].unplug()
    for sender in (0, 2):
        for frame in (arp(ARP_REQUEST, sender, 3), packet(sender, 3)):
            assert hosts.send(sender, frame) <= {1, 2}
    assert hosts.opened == [(0, 1)]


def test_addresses_that_the_placement_lacks_are_found_and_can_move(hosts):
    assert hosts.send(12, arp(ARP_REQUEST, 12, 5000)) == all_but(12)
    to_container = ethernet(CONTAINER, mac(12), 0x0800, b"")
    assert hosts.send(12, to_container) == all_but(12)
    for rank in (19, 3):
        assert hosts.send(rank, ethernet(EVERYONE, CONTAINER, 0x8035, b"")) == all_but(rank)
        assert hosts.send(12, to_container) == {rank}


def test_a_vm_can_take_over_anothers_addresses_and_give_them_back(hosts):
    for rank, asked in ((19, all_but(12)), (5, {5})):
        assert hosts.send(rank, arp(ARP_REQUEST, rank, 5, as_rank=5)) == all_but(rank)
        assert hosts.send(12, arp(ARP_REQUEST, 12, 5)) == asked
    assert hosts.send(19, arp(ARP_REQUEST, 5, 7)) == all_but(19)  # with vm5's hardware address
    assert hosts.send(12, packet(12, 5)) == {19}


def test_a_request_without_a_reply_is_repeated_to_all_but_not_each_time():
    def asked_at(*times):
        directory, found = ArpDirectory(WIDE, lambda: now), []
        for now in times:
            if now is None:
                directory.hear(5, arp(ARP_REPLY, 5, 1))
            else:
                found.append(directory.rank_to_ask(1, arp(ARP_REQUEST, 1, 5)))
        return found

    assert asked_at(0, 0.1, 1, 2, 3.1, 4) == [5, 5, None, 5, None, 5]
    assert asked_at(0, None, 60, None, 120) == [5, 5, 5]


@given(st.integers(0, 42), st.binary(max_size=28))
def test_a_damaged_arp_frame_goes_to_one_host_or_to_all(size, tail):
    content = (arp(ARP_REQUEST, 0, 1)[4 : 4 + size] + tail).ljust(14, b"\x06")
    hosts = spread(3)
    assert hosts.send(0, len(content).to_bytes(4) + content) in ({1}, {2}, {1, 2}, set())


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(["send", "open", "carry"]), st.integers(0, 99))))
def test_hosts_that_open_to_each_other_lose_repeat_and_reorder_nothing(steps):
    hosts, sent = spread(4), {2: [], 3: []}
    for step, number in [("send", 0), ("send", 1), *steps]:
        if step == "send":
            sender, receiver = (2, 3) if number % 2 else (3, 2)
            sent[receiver].append(frame := packet(sender, receiver, b"%d" % len(sent[receiver])))
            hosts.guests[sender].feed(frame)
        elif step == "open" and hosts.wanted:
            hosts.open(*hosts.wanted.pop(number % len(hosts.wanted)))
        elif step == "carry" and hosts.wires:
            hosts.wires[number % len(hosts.wires)].carry(number + 1)
    assert hosts.settle() == sent
    assert sorted(hosts.opened) == [(2, 3), (3, 2)]


def test_frames_that_wait_for_trunks_are_bounded(monkeypatch):
    monkeypatch.setattr(mesh, "MAX_WAITING", 3 * MAX_QUEUED)
    hosts, content = spread(7), bytes(60_000)
    for receiver in range(1, 7):
        for _ in range(50):
            hosts.guests[0].feed(packet(0, receiver, content))
    counts = [len(it) for it in hosts.settle().values()]
    assert counts[0] == MAX_QUEUED // len(content) + 1
    assert sum(counts) == 3 * MAX_QUEUED // len(content) + 1
    assert hosts.send(0, packet(0, 6)) == {6}


def test_frames_that_wait_for_a_trunk_end_with_their_era(hosts):
    hosts.guests[12].feed(packet(12, 19) + solicitation(12))
    for switch in hosts.switches:
        switch.begin_era(1)
    hosts.guests = [Guest(switch, rank) for rank, switch in enumerate(hosts.switches)]
    assert hosts.settle() == {}
    assert hosts.send(12, solicitation(12)) == all_but(12)


def test_the_tree_carries_what_no_trunk_can(hosts):
    hosts.blocked = {(12, 19)}
    for _ in ("it has waited", "it goes at once"):
        assert hosts.send(12, packet(12, 19)) == {19}
    assert hosts.opened == [(12, 1), (1, 0), (0, 2), (2, 19)]
    hosts.blocked.clear()
    hosts.meshes[12].ask_again(19)
    assert hosts.send(12, packet(12, 19)) == {19}
    assert hosts.opened[-1] == (12, 19)
