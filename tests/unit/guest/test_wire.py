import itertools
import os
import socket

import pytest
from hypothesis import given, strategies as st

from vclust.guest import wire
from vclust.guest.link import Outbox
from vclust.guest.loop import Loop
from vclust.guest.wire import Decoder, Kind, ProtocolError

frames = st.lists(
    st.tuples(st.sampled_from(Kind), st.integers(0, 2**32 - 1), st.binary(max_size=40)), max_size=12
)
cuts = st.lists(st.integers(0, 700), max_size=30)


def decode(decoder, data, positions):
    edges = [0, *sorted(positions), len(data) + 700]
    pieces = (memoryview(data)[start:end] for start, end in itertools.pairwise(edges))
    return [(k, c, bytes(payload)) for piece in pieces for k, c, payload in decoder.feed(piece)]


def bytewise(found):
    """How a stream is cut into frames has no meaning."""
    return [
        (kind, channel, part)
        for kind, channel, payload in found
        for part in (payload if kind in wire.STREAMS else [payload])
    ]


@given(frames, cuts)
def test_frames_survive_being_cut_anywhere(sent, positions):
    data = b"".join(wire.frame(*frame) for frame in sent)
    assert bytewise(decode(Decoder(40), data, positions)) == bytewise(sent)


@given(st.binary(max_size=100), st.integers(0, 24), frames, cuts)
def test_a_marker_finds_the_first_frame_after_any_debris(debris, overlap, sent, positions):
    marker = wire.SYNC_HEADER + bytes(range(1, wire.NONCE_SIZE + 1))
    data = debris + marker[:overlap] + marker + b"".join(wire.frame(*frame) for frame in sent)
    first, *rest = decode(Decoder(40, marker), data, positions)
    assert first[0] is Kind.SYNC
    assert bytewise(rest) == bytewise(sent)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (wire.HEADER.pack(99, 0, 0), "unknown frame kind"),
        (wire.HEADER.pack(Kind.RESULT, 0, 41), "too long"),
        (wire.HEADER.pack(Kind.STDOUT, 0, wire.MAX_WINDOW + 1), "too long"),
    ],
)
def test_a_bad_header_is_refused_before_its_payload(header, message):
    with pytest.raises(ProtocolError, match=message):
        decode(Decoder(40), header, [])


@pytest.mark.parametrize("payload", [b"", b"\xff", b"[]", b"[" * 60000, b"1" * 60000])
def test_anything_but_a_json_object_is_a_protocol_error(payload):
    with pytest.raises(ProtocolError):
        wire.decode(payload)


@given(st.lists(st.lists(st.integers(0, 30000), min_size=1, max_size=2), max_size=12))
def test_an_outbox_delivers_everything_in_order_and_counts_it(writes):
    loop, received, progress, sent = Loop(), bytearray(), [], b""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        ours.setblocking(False)
        outbox = Outbox(loop, ours.fileno(), progress.append)
        for sizes in [*writes, [1]]:
            parts = [os.urandom(size) for size in sizes]
            outbox.write(*parts)
            sent += b"".join(parts)

        def read():
            received.extend(theirs.recv(5000))
            if len(received) == len(sent):
                loop.stop()

        loop.add_reader(theirs.fileno(), read)
        loop.call_later(10, loop.stop)
        loop.run()
    assert (received == sent, sum(progress), outbox.pending) == (True, len(sent), 0)
