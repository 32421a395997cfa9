import asyncio
import socket
from contextlib import suppress

from vclust.model.placement import Endpoint
from vclust.network.forwarder import Forwarder
from vclust.protocol import certificates


def frame(destination, source):
    content = (bytes([2 * destination]) * 6 + bytes([2 * source]) * 6).ljust(60, b".")
    return len(content).to_bytes(4) + content


def qemu_on(forwarder, rank):
    end = socket.socket(fileno=forwarder.connect(rank))
    end.settimeout(30)
    return end


def test_frames_cross_a_trunk_while_the_main_loop_is_blocked(tmp_path):
    async def scenario():
        first, second = Forwarder(), Forwarder()
        with qemu_on(first, 0) as a, qemu_on(second, 1) as b:
            peer = Endpoint(
                "first", "", "127.0.0.1", 0, "", trunk_port=first.listen(tmp_path, None)
            )
            await second.link(tmp_path, [peer])
            # From here on nothing is awaited. The first frames may come ahead of the trunk's port.
            a.settimeout(0.1)
            for _ in range(300):
                b.send(frame(1, 2))
                with suppress(TimeoutError):
                    assert a.recv(64) == frame(1, 2)
                    break
            for _ in range(100):
                a.send(frame(2, 1))
                assert b.recv(64, socket.MSG_WAITALL) == frame(2, 1)

    certificates.issue(tmp_path, "0" * 32)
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
