"""QEMU's stream, split into a flat memory and the rest, loads to what the whole would."""

import io
import os

from hypothesis import given, strategies as st

from vclust.vm.qemu.state_stream import split

PAGE, PAGES = 4096, 12
SECTION = b"\0\0\0\x02"
HEAD = (
    b"QEVM\0\0\0\x03\x07\0\0\0\x03q35\x01" + SECTION + b"\x03ram\0\0\0\0\0\0\0\x04"
    b"%b\x03ram%b\x04bios%b"
) % ((2 * PAGES * PAGE | 4).to_bytes(8), *[(PAGES * PAGE).to_bytes(8)] * 2)
END = (0x10).to_bytes(8) + b"\x7e" + SECTION
BORDER = END + b"\x02" + SECTION
TAIL = END + b"\x04the devices" + bytes(300)
pages = st.tuples(st.sampled_from([b"ram", b"bios"]), st.integers(0, PAGES - 1), st.integers(0, 2))
in_order = st.lists(st.integers(0, 2), min_size=PAGES, max_size=PAGES).map(
    lambda fills: [(b"ram", *pair) for pair in enumerate(fills)]
)


def stream_of(records):
    parts, last = [HEAD, BORDER], None
    for record in records:
        if not record:
            parts.append(BORDER)
            continue
        block, number, fill = record
        flags = (8 if fill else 2) | (0x20 if block == last else 0)
        name, last = b"" if block == last else bytes([len(block)]) + block, block
        parts += (number * PAGE | flags).to_bytes(8), name, bytes([fill]) * (PAGE if fill else 1)
    return b"".join(parts) + TAIL


def loaded(stream, memory):
    """What QEMU would make of it."""
    assert stream.startswith(HEAD)
    blocks = {b"ram": bytearray(memory), b"bios": bytearray(PAGES * PAGE)}
    file = io.BytesIO(stream[len(HEAD) :])
    while stream[len(HEAD) + file.tell() :] != TAIL:
        word = int.from_bytes(file.read(8))
        if word == 0x10:
            assert file.read(10) == BORDER[8:]
            continue
        if not word & 0x20:
            block = blocks[file.read(file.read(1)[0])]
        at = word & -PAGE
        block[at : at + PAGE] = file.read(PAGE) if word & 8 else file.read(1) * PAGE
    return blocks


def halves(stream):
    with open(os.memfd_create("memory"), "rb") as memory:
        split(stream, memory.fileno(), PAGES * PAGE, rest := io.BytesIO())
        return rest.getvalue(), memory.read()


@given(st.lists(pages | st.none()), st.just([]) | in_order, st.lists(pages | st.none()))
def test_the_halves_load_to_the_same_in_any_order_of_pages(before, whole, after):
    stream = stream_of([*before, *whole, *after])
    assert loaded(*halves(stream)) == loaded(stream, bytes(PAGES * PAGE))


@given(in_order, st.integers(1, PAGES - 1))
def test_one_pass_leaves_only_its_first_page_in_the_stream(whole, border):
    rest, _ = halves(stream_of([*whole[:border], None, *whole[border:]]))
    assert rest == stream_of([whole[0], None])


@given(in_order, st.integers(0, 60000), st.binary(max_size=20))
def test_a_stream_that_is_not_understood_keeps_its_end(whole, cut, odd):
    tail = b"\xff" * (2 * PAGE + 16)
    rest, memory = halves(stream_of(whole)[:cut] + odd + tail)
    assert rest.endswith(tail[:PAGE])
    assert len(memory) == PAGES * PAGE
