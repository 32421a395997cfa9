import asyncio
import socket
from contextlib import ExitStack

import pytest
from msgspec.structs import replace

from tests.support.ethernet import layout_of, packet
from vclust.model.errors import VclustError
from vclust.model.hosts.placement import Endpoint
from vclust.network.forwarder import Forwarder
from vclust.protocol import certificates


def frame(destination, source):
    content = (bytes([2 * destination]) * 6 + bytes([2 * source]) * 6).ljust(60, b".")
    return len(content).to_bytes(4) + content


def qemu_on(forwarder, rank):
    end = socket.socket(fileno=forwarder.connect(rank))
    end.settimeout(30)
    return end


class Linked(ExitStack):
    """Hosts on the loopback, each with a forwarder and the rank of its number."""

    def __init__(self, job_dir, count):
        super().__init__()
        certificates.issue(job_dir, "0" * 32)
        self._job_dir, self.notices = job_dir, asyncio.Queue()
        self.forwarders, self.endpoints = [Forwarder() for _ in range(count)], []
        layout = layout_of([f"n{it}" for it in range(count)])
        for host, it in zip(layout.hosts, self.forwarders, strict=True):
            it.span(host, {0: layout}, self.notices.put_nowait)
            port = it.listen(job_dir, None)
            self.endpoints.append(Endpoint(host, "", "127.0.0.1", 0, "", trunk_port=port))
        self.vms = [self.enter_context(qemu_on(it, n)) for n, it in enumerate(self.forwarders)]

    def with_deaf(self, host):
        """The endpoints, with a port for that host at which nothing listens."""
        (deaf := self.enter_context(socket.socket())).bind(("127.0.0.1", 0))
        endpoints = self.endpoints[:]
        endpoints[host] = replace(endpoints[host], trunk_port=deaf.getsockname()[1])
        return endpoints

    async def link(self, endpoints=None):
        for it in self.forwarders:
            await it.link(self._job_dir, endpoints or self.endpoints)

    def exchange(self, a, b):
        """Both send at once."""
        streams = {
            (it, to): b"".join(packet(it, to, b"%d" % n) for n in range(100))
            for it, to in ((a, b), (b, a))
        }
        for (sender, _), stream in streams.items():
            self.vms[sender].sendall(stream)
        for (_, receiver), stream in streams.items():
            with self.vms[receiver].makefile("rb") as arrived:
                assert arrived.read(len(stream)) == stream


def test_frames_wait_for_their_trunks_and_cross_while_the_main_loop_is_blocked(tmp_path):
    async def scenario():
        with Linked(tmp_path, 4) as hosts:
            hosts.vms[3].send(packet(3, 1))
            await hosts.link()
            assert hosts.vms[1].recv(64) == packet(3, 1)
            hosts.exchange(2, 3)
            hosts.exchange(0, 1)

    asyncio.run(scenario())


@pytest.mark.parametrize("deaf", [0, 2])
def test_a_host_whose_trunk_port_is_closed_fails_the_start(tmp_path, deaf):
    async def scenario():
        with Linked(tmp_path, 3) as hosts:
            await hosts.link(hosts.with_deaf(deaf))

    with pytest.raises(VclustError, match=f"cannot reach n{deaf} .*nothing listens there"):
        asyncio.run(scenario())


def test_a_trunk_that_fails_later_is_named_and_its_frames_still_arrive(tmp_path):
    async def scenario():
        with Linked(tmp_path, 4) as hosts:
            await hosts.link()
            await hosts.forwarders[2].link(tmp_path, hosts.with_deaf(3))
            hosts.vms[2].send(packet(2, 3))
            assert hosts.vms[3].recv(64) == packet(2, 3)
            return await asyncio.wait_for(hosts.notices.get(), 30)

    assert "on n2, the private network cannot reach n3" in asyncio.run(scenario())


def test_a_host_without_files_to_spare_talks_through_the_tree(tmp_path):
    async def scenario():
        with Linked(tmp_path, 4) as hosts:
            hosts.forwarders[3]._trunks.room = 0
            await hosts.link()
            hosts.exchange(2, 3)
            assert not hosts.forwarders[3]._switches[0].mesh.is_joined(2)

    asyncio.run(scenario())


def test_a_new_qemu_takes_over_its_ranks_port_and_no_half_frame():
    forwarder = Forwarder()
    with qemu_on(forwarder, 0) as old, qemu_on(forwarder, 1) as other:
        old.send(frame(2, 1) + frame(2, 1)[:9])
        assert other.recv(64) == frame(2, 1)
        with qemu_on(forwarder, 0) as new:
            assert old.recv(1) == b""
            other.send(frame(1, 2))
            new.send(frame(2, 1))
            assert (new.recv(64), other.recv(64)) == (frame(1, 2), frame(2, 1))
