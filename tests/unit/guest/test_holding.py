"""A real guest agent, whose command is held and taken up by new clients at any points."""

import asyncio
import os
import socket
import subprocess
import sys

from hypothesis import given, settings, strategies as st

from vclust.guest.command import MARK, Command
from vclust.guest.wire import NUMBER, Kind
from vclust.node.commands.channel import Channel
from vclust.node.commands.session import Session

DATA = b"".join(b"%d\n" % number for number in range(60_000))
WINDOWS = [4096, 50_000, 1 << 20]
CAT = Command(["sh", "-c", "cat; exit 5"], {MARK: "key"}, caller_cwd="/", caller_env={})


class Client:
    """Like `vclust run`, it sends all its input from the start."""

    def __init__(self, output, window):
        self.output, self.heard, self.sent = output, asyncio.Event(), 0
        self.channel = Channel(self, 0, CAT, window)
        self.feed(window)

    def feed(self, room):
        data, is_open = DATA[self.sent : self.sent + room], self.sent < len(DATA)
        self.sent += len(data)
        if is_open:
            self.channel.from_client(Kind.STDIN, data)
        if is_open and self.sent == len(DATA):
            self.channel.from_client(Kind.STDIN_END, b"")

    def send(self, kind, _, payload):
        soon = asyncio.get_running_loop().call_soon
        if kind is Kind.STDOUT:
            self.output += payload
            soon(self.channel.from_client, Kind.CREDIT, NUMBER.pack(len(payload)))
        elif kind is Kind.CREDIT:
            soon(self.feed, int.from_bytes(payload))
        self.heard.set()


async def pass_through(fd, window, stops):
    """At each stop the command goes on with its client, or with a new one of that window."""
    output, faults = bytearray(), []

    async def connect(kept, window):
        session, client = Session(os.dup(fd), 1, faults.append), Client(output, window)
        session.expect(kept)
        await session.greet()
        session.open(client.channel)
        return session, client

    session, client = await connect({}, window)
    for size, new_window in [*sorted(stops), (len(DATA) + 1, 0)]:
        while len(output) < size and not client.channel.finished:
            client.heard.clear()
            await client.heard.wait()
        await session.quieten()
        if client.channel.finished:
            break
        if new_window:
            kept = session.kept()
            session.close()
            session, client = await connect(kept, new_window)
        else:
            session.let_through()
    session.close()
    assert faults == []
    return output, client.channel.result


@settings(derandomize=True, max_examples=25, deadline=None)
@given(
    st.sampled_from(WINDOWS),
    st.lists(st.tuples(st.integers(0, len(DATA)), st.sampled_from([0, *WINDOWS])), max_size=6),
)
def test_no_byte_of_input_or_output_is_lost_or_repeated(window, stops):
    ours, theirs = socket.socketpair()
    argv = [sys.executable, "-m", "vclust.guest", "host", str(theirs.fileno()), "1"]
    with subprocess.Popen(argv, pass_fds=[theirs.fileno()]), ours:
        theirs.close()
        output, result = asyncio.run(
            asyncio.wait_for(pass_through(ours.fileno(), window, stops), 30)
        )
    assert (output == DATA, result.status) == (True, 5)
