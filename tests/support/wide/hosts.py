"""Many hosts in one process, on the loopback. Its stdin and stdout are those of their srun.

Each has vclust's own TLS, RPC, server for clients, switch and trunks. Only its guest is made up,
and knows these commands:

    hostname      says its host's name
    cat           copies its input, and exits with 128 + N on signal N
    ping          finds the next rank by ARP, and awaits its answer to a frame
    solicit       sends the multicast of a guest that has just booted
    vanish RANK   has that rank's host hang up
"""

import asyncio
import json
import os
import socket
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path

from tests.support.ethernet import ARP_REPLY, ARP_REQUEST, arp, layout_of, packet, solicitation
from vclust.guest import wire
from vclust.guest.command import EXITED, Result
from vclust.guest.wire import Kind
from vclust.model.hosts.placement import Endpoint, Placement
from vclust.model.states import VmState
from vclust.network.frames import frames_in
from vclust.network.switch import Inlet, Switch
from vclust.network.trunks import Trunks
from vclust.node import control, messages
from vclust.node.clients import ClientServer
from vclust.protocol import envelope, events, tls
from vclust.protocol.peer import Peer
from vclust.system.loop import in_background, lines_of, read_pipe, within
from vclust.system.machine.resources import allow_many_files

counts = Counter()
# All hosts share one thread, where a thousand handshakes at once would miss their deadlines.
pings_at_once = asyncio.Semaphore(32)


def tell(event):
    counts["events"] += 1
    events.tell(event)


class Guest(Inlet):
    """A rank, and its port on the switch."""

    reason_to_skip = ""

    def __init__(self, switch, rank):
        super().__init__(switch, rank)
        self._answered = asyncio.Event()
        switch.of_rank[rank] = self
        switch.ports.add(self)

    def adapt(self, command):
        return command

    def open(self, channel):
        counts["commands"] += 1
        match channel.command.argv:
            case ["cat"]:
                channel.attach(_Cat(channel), 0, 1)
                return
            case ["ping"]:
                in_background(self._ping(channel))
                return
            case ["vanish", rank] if int(rank) == self.sender:
                with socket.socket(fileno=os.dup(channel._client._fd)) as connection:
                    connection.shutdown(socket.SHUT_WR)
                return
            case ["solicit"]:
                self.feed(solicitation(self.sender))
            case ["hostname"]:
                channel.from_guest(Kind.STDOUT, b"n%d\n" % self.sender)
        channel.finish(Result(EXITED, 0))

    async def _ping(self, channel):
        async with pings_at_once:
            self._answered.clear()
            following = (self.sender + 1) % len(self._switch.mesh.layout.hosts)
            self.feed(arp(ARP_REQUEST, self.sender, following))
            is_answered = await within(60, self._answered)
        channel.finish(Result(EXITED, 0 if is_answered else 1))

    def send(self, sender, runs, more_room=0):
        own, answer = self.sender, partial(asyncio.get_running_loop().call_soon, self.feed)
        for frame in frames_in(b"".join(runs)):
            counts["frames"] += 1
            if frame == arp(ARP_REQUEST, sender, own):
                answer(arp(ARP_REPLY, own, sender))
            elif frame == arp(ARP_REPLY, sender, own):
                answer(packet(own, sender, b"ping"))
            elif frame == packet(sender, own, b"ping"):
                answer(packet(own, sender, b"pong"))
            elif frame == packet(sender, own, b"pong"):
                self._answered.set()


class _Cat:
    def __init__(self, channel):
        self._channel = channel

    def send(self, kind, number, payload):
        if kind is Kind.STDIN:
            self._channel.from_guest(Kind.STDOUT, payload)
            self._channel.from_guest(Kind.CREDIT, wire.NUMBER.pack(len(payload)))
        elif kind in (Kind.STDIN_END, Kind.SIGNAL):
            self._channel.finish(Result(EXITED, 128 + wire.number(payload) if payload else 0))


class _Link(Peer):
    calls, notes = control.Calls, control.Notes

    async def answer(self, call, send_update):
        counts["calls"] += 1
        return []

    def hear(self, note):
        counts["notes"] += 1
        if isinstance(note, messages.AdoptTasks):
            self.note(messages.TaskInventory([], []))
        elif isinstance(note, messages.StartTask):
            self.note(messages.TaskEnded(note.run, Result(EXITED, 0), time.time(), time.time()))


class Host:
    def __init__(self, rank, placement, layout, context):
        self.name, switch = placement.host(rank), Switch(asyncio.get_running_loop())
        self.trunks = Trunks(self.name, lambda text: tell(envelope.Notice(text)))
        self.trunks.add(switch, layout)
        ranks, slots = {rank: Guest(switch, rank)}, [placement.slots[rank]]
        self._clients = ClientServer(ranks, slots, placement.host_count)
        port, trunk_port = (self._listen(context) for _ in range(2))
        self.endpoint = Endpoint(self.name, self.name, "", port, "/unused", 0, trunk_port)

    def _listen(self, context):
        listener = socket.create_server(("127.0.0.1", 0))
        in_background(tls.accept_all(listener, context, self._serve))
        return listener.getsockname()[1]

    async def _serve(self, stream, greeting):
        counts[greeting.split()[0].decode() + " connections"] += 1
        if greeting == tls.Purpose.CALLS:
            await _Link(stream, "the launcher").serve()
        elif greeting == tls.Purpose.STREAMS:
            ours, theirs = socket.socketpair()
            in_background(tls.relay(stream, ours))
            await self._clients.serve(theirs)
        else:
            await self.trunks.accept(stream, greeting)


async def orders():
    async for text in lines_of(await read_pipe(sys.stdin.buffer)):
        counts["orders"] += 1
        yield text


async def live():
    lines = orders()
    order = envelope.read(await anext(lines), messages.Order)
    placement, job_dir = Placement.from_runs(order.placement), Path(order.job.job_dir)
    server, client = (tls.context(job_dir, server=it) for it in (True, False))
    layout, hosts = layout_of(placement.hosts), []
    for rank, slot in enumerate(placement.slots):
        hosts.append(Host(rank, placement, layout, server))
        tell(events.Listening(hosts[-1].endpoint, (slot.cores,)))
    introduced = envelope.read(await anext(lines), messages.Introductions).endpoints
    endpoints = {it.host: it for it in introduced}
    for host in hosts:
        await host.trunks.link(client, endpoints)
        tell(events.Linked(host.name))
    counts["trunks at the start"] = counts["trunk connections"]
    for rank in range(len(hosts)):
        tell(events.VmChanged(rank, VmState.RUNNING, count=1))
        await asyncio.sleep(0.001)  # guests are ready one by one, and each wakes the launcher
    async for _ in lines:
        pass
    Path("counts.json").write_text(json.dumps(counts))
    os._exit(0)


if __name__ == "__main__":
    allow_many_files()
    asyncio.run(live())
