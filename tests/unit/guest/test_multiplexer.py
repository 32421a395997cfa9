"""The protocol of forwarded ports, with real sockets."""

import random
import socket
import threading
from contextlib import ExitStack, suppress

from hypothesis import given, settings, strategies as st

from vclust.guest.loop import Loop
from vclust.guest.ports.multiplexer import WINDOW, Multiplexer, Op, Stream
from vclust.guest.wire import CHUNK, HEADER, NUMBER


def connected(stack):
    with socket.create_server(("127.0.0.1", 0)) as server:
        near = stack.enter_context(socket.create_connection(server.getsockname(), 30))
        return near, stack.enter_context(server.accept()[0])


def pair(stack):
    return [stack.enter_context(end) for end in socket.socketpair()]


def send_and_end(peer, data):
    with suppress(OSError):
        peer.sendall(data)
        peer.shutdown(socket.SHUT_WR)


SIZES = st.sampled_from([0, 1, CHUNK, WINDOW - 1, WINDOW, WINDOW + 1, 5 * WINDOW])


@settings(max_examples=15)
@given(st.lists(st.tuples(SIZES, SIZES), min_size=1, max_size=4))
def test_each_direction_arrives_whole_while_other_connections_are_stalled(sizes):
    with ExitStack() as stack:
        loop, trunk, faults, expected = Loop(), pair(stack), [], []

        def on_end(fault):
            faults.append(fault)
            loop.stop()

        sides = [Multiplexer(loop, it.fileno(), it.fileno(), on_end) for it in trunk]
        for key, both in enumerate(sizes):
            ends = [connected(stack) for _ in sides]
            for side, (near, far), (other, _), size in zip(
                sides, ends, ends[::-1], both, strict=True
            ):
                Stream(side, key, far).start()
                data = random.Random(f"{key} {size}").randbytes(size)
                threading.Thread(target=send_and_end, args=(near, data), daemon=True).start()
                expected.append((other, data))
        (thread := threading.Thread(target=loop.run, daemon=True)).start()
        for reader, data in reversed(expected):
            with reader.makefile("rb") as file:
                assert file.read() == data
        trunk[0].shutdown(socket.SHUT_RDWR)
        thread.join()
        assert not any(faults)


def feed(data):
    """Give one end with one connection these bytes. Return its faults, and what it passed on."""
    with ExitStack() as stack:
        loop, (ours, theirs), faults = Loop(), pair(stack), []
        client, accepted = connected(stack)

        def on_end(fault):
            faults.append(fault)
            loop.stop()

        stream = Stream(Multiplexer(loop, ours.fileno(), ours.fileno(), on_end), 0, accepted)
        (thread := threading.Thread(target=send_and_end, args=(theirs, data))).start()
        loop.run()
        ours.shutdown(socket.SHUT_RDWR)
        thread.join()
        stream.close()
        try:
            with client.makefile("rb") as file:
                return faults, file.read()
        except ConnectionResetError:
            return faults, None


def frame(op, payload=b"", key=0):
    return HEADER.pack(op, key, len(payload)) + payload


PAYLOADS = st.binary(max_size=6) | st.builds(NUMBER.pack, st.integers(0, 2**32 - 1))


@given(st.lists(st.builds(frame, st.integers(0, 8), PAYLOADS, st.integers(0, 1)) | st.binary()))
def test_any_bytes_of_a_guests_end_the_stream_once_and_raise_nothing(pieces):
    assert len(feed(b"".join(pieces))[0]) == 1


def test_a_client_sees_an_end_only_if_the_guest_sent_one():
    assert feed(frame(Op.DATA, b"whole") + frame(Op.END)) == ([None], b"whole")
    assert feed(frame(Op.DATA, b"half")) == ([None], None)


def test_a_guest_cannot_make_the_host_hold_more_than_a_window():
    for data in (frame(Op.DATA, bytes(CHUNK)) * 200, frame(Op.CREDIT, NUMBER.pack(1))):
        assert "past its window" in str(feed(data)[0][0])
    assert "malformed" in str(feed(HEADER.pack(Op.DATA, 0, 1 << 30))[0][0])
