"""Nothing that a guest sends may crash the node agent or grow its memory.

A real guest's agent keeps to the protocol, so here the test plays the guest.
"""

import asyncio
import socket
from contextlib import suppress

import pytest
from hypothesis import given, strategies as st

from vclust.guest import wire
from vclust.guest.command import Command
from vclust.guest.wire import NUMBER, Kind
from vclust.network.switch import Switch
from vclust.node.commands import liveness
from vclust.node.commands.channel import Channel
from vclust.node.commands.session import Session
from vclust.protocol.streams import CommandEnded
from vclust.system.codec import decode
from vclust.vm import console
from vclust.vm.panics import PanicReader

WINDOW = 64


class SilentClient:
    def __init__(self):
        self.frames = []

    def send(self, kind, rank, payload):
        self.frames.append((kind, bytes(payload)))


async def play(data):
    """Return the faults reported, and the frames relayed, when a guest sends `data` and leaves."""
    loop, faults, client, crashes = asyncio.get_running_loop(), asyncio.Queue(), SilentClient(), []
    loop.set_exception_handler(lambda _, context: crashes.append(context))
    ours, guest = socket.socketpair()
    with guest:
        guest.setblocking(False)
        session = Session(ours.detach(), 1, faults.put_nowait)
        greeting = asyncio.create_task(session.greet())
        sync = await loop.sock_recv(guest, 100)
        guest.send(sync + wire.frame(Kind.HELLO, 0, wire.encode({"version": wire.VERSION})))
        await greeting
        session.open(Channel(client, 0, Command(["true"], {}), WINDOW))
        with suppress(ConnectionError):
            await loop.sock_sendall(guest, data)
            guest.shutdown(socket.SHUT_WR)
        fault = await asyncio.wait_for(faults.get(), 10)
    assert not crashes
    return fault, client.frames


results = st.fixed_dictionaries(
    dict.fromkeys(
        ("outcome", "status", "reason"),
        st.sampled_from(["exited", 0, 256, -1, None, True, [], {}, "text", 1.5]),
    )
).map(wire.encode)
frames = st.builds(
    wire.frame, st.sampled_from(Kind), st.integers(0, 2), st.binary(max_size=50) | results
)


@given(st.lists(frames | st.binary(max_size=12), max_size=8))
def test_no_input_crashes_the_relay_or_gets_past_the_window(pieces):
    _, relayed = asyncio.run(play(b"".join(pieces)))
    assert sum(len(payload) for kind, payload in relayed if kind in wire.STREAMS) <= WINDOW
    assert {kind for kind, _ in relayed} <= {Kind.STDOUT, Kind.STDERR, Kind.RESULT, Kind.STDIN_END}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (wire.frame(Kind.STDOUT, 1, b"x") * (WINDOW + 1), "past its window"),
        (wire.frame(Kind.CREDIT, 1, NUMBER.pack(1)), "past its window"),
        (wire.frame(Kind.STDIN_END, 1) * 2, "out of turn"),
        (wire.frame(Kind.STDOUT, 2, b"x"), "out of turn"),
        (wire.frame(Kind.RESULT, 1, b'{"outcome":"exited","status":300,"reason":""}'), "malformed"),
        (wire.HEADER.pack(Kind.RESULT, 1, 1 << 30), "too long"),
    ],
)
def test_a_violation_ends_the_connection_and_is_named(data, message):
    assert message in asyncio.run(play(data))[0]


def test_a_full_window_is_allowed():
    fault, relayed = asyncio.run(play(wire.frame(Kind.STDOUT, 1, bytes(WINDOW))))
    assert (fault, relayed) == ("", [(Kind.STDOUT, bytes(WINDOW))])


def test_a_console_flood_keeps_its_end_within_the_bound(tmp_path):
    log = console.Console(tmp_path / "vm0.log")
    for index in range(100):
        log.write(b"%065535d\n" % index)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 2 * console.LOG_SIZE
    assert (tmp_path / "vm0.log").read_bytes().endswith(b"099\n")
    assert len(log.tail) <= 16 << 10


def ethernet(destination, source, size=60):
    frame = (bytes([2 * destination]) * 6 + bytes([2 * source]) * 6).ljust(size, b".")
    return len(frame).to_bytes(4) + frame


async def three_ports():
    switch, ends = Switch(asyncio.get_running_loop()), []
    for rank in range(3):
        ours, theirs = socket.socketpair()
        theirs.setblocking(False)
        switch.plug(ours.detach(), rank)
        ends.append((switch.of_rank[rank], theirs))
    return asyncio.get_running_loop(), *zip(*ends, strict=True)


def test_the_switch_floods_until_it_has_learnt_an_address():
    async def scenario():
        loop, ports, (a, b, c) = await three_ports()
        for byte in ethernet(2, 1):
            a.send(bytes([byte]))
            await asyncio.sleep(0)
        assert [await loop.sock_recv(end, 999) for end in (b, c)] == [ethernet(2, 1)] * 2
        b.send(ethernet(1, 2) + ethernet(9, 2))
        assert await loop.sock_recv(a, 999) == ethernet(1, 2) + ethernet(9, 2)
        assert await loop.sock_recv(c, 999) == ethernet(9, 2)
        for port in ports:
            port.unplug()

    asyncio.run(scenario())


def test_the_switch_drops_frames_for_a_vm_that_does_not_read():
    async def scenario():
        loop, ports, (a, _b, _c) = await three_ports()
        await loop.sock_sendall(a, ethernet(2, 1, 1500) * 20000 + (1 << 30).to_bytes(4))
        assert await loop.sock_recv(a, 1) == b""  # unplugged for that absurd length
        assert 0 < ports[1]._outbox.pending < 2 << 20
        for port in ports:
            port.unplug()

    asyncio.run(scenario())


@pytest.mark.parametrize("guest_is", ["frozen", "answering", "checkpointed"])
def test_a_command_is_given_up_only_in_a_guest_that_should_answer_and_does_not(
    monkeypatch, guest_is
):
    monkeypatch.setattr(liveness, "ASKING_SECONDS", 0.01)
    monkeypatch.setattr(liveness, "SILENCE_SECONDS", 0.02)

    async def converse():
        loop, (ours, guest) = asyncio.get_running_loop(), socket.socketpair()
        with guest:
            guest.setblocking(False)
            session, client = Session(ours.detach(), 1, pytest.fail), SilentClient()
            greeting = asyncio.create_task(session.greet())
            sync = await loop.sock_recv(guest, 100)
            guest.send(sync + wire.frame(Kind.HELLO, 0, wire.encode({"version": wire.VERSION})))
            await greeting
            session.monitor(lambda is_frozen: None)
            if guest_is == "checkpointed":
                session.hold()
            session.open(Channel(client, 0, Command(["sleep", "9"], {}), WINDOW))
            if guest_is == "answering":
                guest.send(wire.frame(Kind.STDIN_END, 1, b""))
            for _ in range(20):
                await asyncio.sleep(0.01)
            session.close()
            return [
                decode(data, CommandEnded) for kind, data in client.frames if kind is Kind.RESULT
            ]

    results = asyncio.run(converse())
    assert [it.result.outcome for it in results] == ["lost"] * (guest_is == "frozen")


@given(st.lists(st.binary(max_size=40), max_size=6), st.integers(1, 50))
def test_a_panic_is_read_however_the_console_cuts_it_and_cannot_drive_a_terminal(noise, size):
    text = b"\n".join([*noise, b"BUG: here\r", b"Kernel panic - not syncing: \x1b[2J\r", *noise])
    words = PanicReader()
    signs = [words.hear(text[at : at + size]) for at in range(0, len(text), size)]
    stall = words.take()
    assert (sum(signs), stall.state, words.take()) == (1, "panicked", None)
    assert stall.reason.endswith("panicked: \\x1b[2J")
    assert stall.oops.startswith("BUG: here\n")
    assert stall.oops.replace("\n", "").replace("\t", "").isprintable()
