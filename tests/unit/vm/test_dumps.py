"""Completing QEMU's dumps, whose memory is the guest's to fill."""

import struct
import subprocess
import tempfile

import pytest
from hypothesis import given, settings, strategies as st

from vclust.vm.dumps import elf, kernel_core
from vclust.vm.dumps.kernel_core import HEADER_ROOM, Findings, complete
from vclust.vm.dumps.page_tables import END, IMAGE_START, PAGE, AddressSpace

TEXT, LARGE = IMAGE_START + (16 << 20), 2 << 20
ROOT = 2 * PAGE


class Memory(bytearray):
    """A guest's, with page tables from ROOT up."""

    def __init__(self, size=1 << 20, levels=4):
        super().__init__(size)
        self.shifts = range(3 + 9 * levels, 11, -9)
        self._free = ROOT + 2 * PAGE

    def read(self, address, size):
        return bytes(self[address : address + size])

    def put(self, address, data):
        self[address : address + len(data)] = data

    def map(self, virtual, physical, size=PAGE):
        table = ROOT
        for shift in self.shifts:
            place = table + 8 * (virtual >> shift & 511)
            if size == 1 << shift:  # with NX, and for a large page PAT, which are no address
                flags = 1 << 63 | (1 if size == PAGE else 0x1081)
                return struct.pack_into("<Q", self, place, physical | flags)
            if not (table := struct.unpack_from("<Q", self, place)[0] & -PAGE):
                table, self._free = self._free, self._free + PAGE
                struct.pack_into("<Q", self, place, table | 1)
        raise AssertionError(size)


def completed(file, memory, cr3=ROOT):
    notes = elf.note(b"QEMU", struct.pack("<416xQQ8x", cr3, 0))
    start = elf.headers(62, notes, [elf.Segment(0, 0, len(memory), PAGE)]).ljust(PAGE, b"\0")
    file.write(bytes(HEADER_ROOM) + start + memory)
    file.flush()
    return complete(file.fileno())


def info(text, physical):
    lines = (
        "OSRELEASE=6.1",
        f"SYMBOL(_stext)={text:x}",
        f"NUMBER(phys_base)={physical - (text - IMAGE_START)}",
        f"KERNELOFFSET={text - TEXT:x}",
    )
    return "".join(f"{line}\n" for line in lines).encode()


@pytest.fixture
def file(tmp_path):
    with (tmp_path / "core").open("w+b") as opened:
        yield opened


@given(
    st.sampled_from([4, 5]),
    st.dictionaries(
        st.integers(1, 5) | st.integers(1, 1 << 26),
        st.tuples(st.sampled_from([PAGE, LARGE]), st.integers(0, 5) | st.integers(0, 1 << 30)),
        max_size=12,
    ),
)
def test_the_mappings_are_those_that_were_entered(levels, entries):
    memory = Memory(levels=levels)
    entered = {(END - slot * LARGE, frame * size, size) for slot, (size, frame) in entries.items()}
    for mapping in entered:
        memory.map(*mapping)
    space = AddressSpace(memory.read, ROOT | 5, 1 << 12 if levels == 5 else 0)
    found = list(space.mappings(space.kernel_start, END))
    assert found == sorted(found)
    assert sum(it.size for it in found) == sum(size for *_, size in entered)
    for virtual, physical, size in entered:
        (whole,) = (it for it in found if 0 <= virtual - it.virtual <= it.size - size)
        assert whole.physical - whole.virtual == physical - virtual


def test_tables_that_all_lead_to_each_other_are_read_once():
    reads = []

    def read(address, size):
        reads.append(address)
        return struct.pack("<Q", (address + PAGE) | 1) * 512

    space = AddressSpace(read, 0, 0)
    assert len(list(space.mappings(space.kernel_start, END))) == 512
    assert len(reads) == 4


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(ROOT // 8, 8 * 512 - 1), st.integers(0, END - 1))))
def test_any_damage_to_the_tables_leaves_a_core_file_with_all_memory(damage):
    memory = Memory(8 * PAGE)
    memory.map(TEXT, 0)
    for index, value in damage:
        for place in (index, index | 511):  # the kernel's entries are the last
            struct.pack_into("<Q", memory, 8 * place, value if value & 2 else value % len(memory))
    with tempfile.TemporaryFile() as file:
        completed(file, memory)
        core = elf.Core(file.fileno(), 0)
        assert core.read(0, len(memory)) == memory
        assert all(it.offset + it.size <= HEADER_ROOM + PAGE + len(memory) for it in core.segments)


@pytest.mark.parametrize("cr3", [ROOT, ROOT + PAGE], ids=["in the kernel", "in a process with PTI"])
def test_a_moved_kernel_gets_its_addresses_and_its_own_vmcoreinfo(file, cr3):
    memory, text = Memory(), TEXT + 7 * LARGE
    memory.map(text, 0x80000)
    memory.map(text + PAGE, 0xFEE00000)  # a device's
    memory.put(0x40000, elf.note(b"VMCOREINFO", info(text, 0x70000)))  # of an earlier boot
    memory.put(0x50000, elf.note(b"VMCOREINFO", info(text, 0x80000)))
    assert completed(file, memory, cr3) == Findings(True, 7 * LARGE)
    assert list(elf.Core(file.fileno(), 0).notes_named(b"VMCOREINFO")) == [info(text, 0x80000)]
    listing = subprocess.check_output(["readelf", "-lW", file.name], text=True)
    loads = [line.split()[1:5] for line in listing.splitlines() if "LOAD" in line]
    assert [[int(it, 16) for it in load] for load in loads] == [
        [HEADER_ROOM + PAGE, 0, 0, len(memory)],
        [HEADER_ROOM + PAGE + 0x80000, text, 0x80000, PAGE],
    ]


def test_without_vmcoreinfo_the_page_tables_tell_how_far_the_kernel_has_moved(file):
    (memory := Memory()).map(TEXT + LARGE, 0x80000)
    assert completed(file, memory) == Findings(True, LARGE)


def test_the_most_mappings_fit_before_the_memory_and_the_images_come_first(file):
    memory = Memory()
    memory.map(TEXT, 0x80000)
    for page in range(kernel_core.MAX_SEGMENTS):
        memory.map(0xFFFF_C900_0000_0000 + page * PAGE, 0)
    assert completed(file, memory).lacks_addresses
    core = elf.Core(file.fileno(), 0)
    assert core.segments[1].physical == 0x80000
    cpus = 255 * (elf.note(b"CORE", bytes(336)) + elf.note(b"QEMU", bytes(448)))
    assert len(elf.headers(62, cpus + bytes(2 * PAGE), core.segments)) < HEADER_ROOM
