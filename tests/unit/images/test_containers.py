"""The parsers of container images, on input that is arbitrary or spoilt."""

import bz2
import struct
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given, settings, strategies as st

from tests.support import trees
from tests.support.containers import (
    directory,
    entry,
    hard_link,
    layer,
    squashed,
    symlink,
    with_checksums,
)
from vclust.images.containers import sources, streams
from vclust.images.containers.references import parse_reference
from vclust.images.filesystem.ext4 import Ext4Writer
from vclust.images.filesystem.qcow2 import Qcow2Writer
from vclust.images.filesystem.tree import Node, directory as new_directory
from vclust.model.errors import UsageError
from vclust.model.request import parse_disk

DIGEST = "sha256:" + "0f" * 32


@pytest.mark.parametrize(
    ("text", "whole", "name"),
    [
        ("python:3.12", "docker.io/library/python:3.12", "python-3.12"),
        ("docker://index.docker.io/alpine", "docker.io/library/alpine:latest", "alpine"),
        ("owner/tool", "docker.io/owner/tool:latest", "tool"),
        ("localhost/a/b:1", "localhost/a/b:1", "b-1"),
        (f"[::1]:5000/a@{DIGEST}", f"[::1]:5000/a@{DIGEST}", "a-0f0f0f0f0f0f"),
        (f"example.org/a:1@{DIGEST}", f"example.org/a@{DIGEST}", "a-1"),
    ],
)
def test_references_have_dockers_defaults(text, whole, name):
    found = parse_reference(text)
    assert (str(found), found.short_name) == (f"docker://{whole}", name)
    assert found.is_on_loopback == text.startswith(("localhost", "["))


def test_a_name_has_dockers_limit_however_it_is_written():
    longest = parse_reference(f"{'a' * 247}:{'1' * 128}")
    assert parse_reference(str(longest)) == longest
    with pytest.raises(UsageError, match="limit of 255 characters"):
        parse_reference("a" * 248)


@given(st.text("aB0./:-_@[] \n", max_size=12))
def test_a_reference_is_refused_or_reads_back_as_itself(text):
    with suppress(UsageError):
        assert str(parse_reference(whole := str(parse_reference(text)))) == whole
        assert whole.isprintable()
        assert " " not in whole


@given(st.integers(64, 4 << 20), st.text("a :/.", max_size=8))
def test_a_disk_has_its_size_and_an_absolute_path(size, path):
    with suppress(UsageError):
        disk = parse_disk(f"{size}M:/{path}")
        assert (disk.size, disk.path[0], ".." in disk.path.split("/")) == (size, "/", False)


@given(st.lists(st.tuples(st.integers(0, 1 << 40), st.binary(min_size=1, max_size=9)), max_size=5))
@settings(max_examples=15)
def test_qemu_reads_what_was_written_to_a_qcow2(writes):
    with tempfile.NamedTemporaryFile() as file:
        disk, expected = Qcow2Writer(file, 2 << 40), {}
        for offset, data in writes:
            disk.write(offset, data)
            expected |= enumerate(data, offset)
        disk.finish()
        subprocess.run(["qemu-img", "check", "-q", file.name], check=True)
        reads = [f"-cread -P {value} {offset} 1" for offset, value in expected.items()]
        subprocess.run(["qemu-io", *reads, "-cread -P 0 1500G 1M", file.name], check=True)


def test_a_file_system_of_several_groups_and_a_file_of_many_pieces_are_sound(tmp_path):
    with (tmp_path / "disk").open("wb") as file:
        disk, root = Ext4Writer(file, 301 << 20), new_directory()
        root.entries[b"pieces"] = node = Node(0o100644)
        disk.store(node, 1 << 30, ((8192 * number + 5, b"x") for number in range(1500)))
        root.make_directories([b"many"]).entries.update(
            (b"%d" % number, Node(0o100644)) for number in range(33_000)
        )
        disk.finish(root)
    raw = trees.check_disk(tmp_path / "disk", tmp_path)
    read = f"/usr/sbin/debugfs -R 'cat pieces' {raw} | head -c 20000000 | tr -d '\\0'"
    assert subprocess.run(read, shell=True, capture_output=True).stdout == b"x" * 1500


def convert(data, work):
    (work / "it").write_bytes(data)
    assert sources.is_container(str(work / "it"))
    with tempfile.TemporaryDirectory(dir=work) as name:
        sources.Conversion(Path(name, "disk"), lambda _: None).run(str(work / "it"), "", "it")


@pytest.mark.parametrize("level", [1, 6, 9])
def test_bzip2_is_known_at_any_level(level, tmp_path):
    convert(bz2.compress(layer([entry("bin/x", b"#!", mode=0o755)]), level), tmp_path)


def test_a_squashfs_block_is_no_larger_packed_than_unpacked(tmp_path):
    """Else each could make vclust read 16 MiB."""
    data = squashed([entry("x", b"a" * 4096, mode=0o755)], "-noI", "-no-fragments") + bytes(9000)
    convert(data, tmp_path)
    # The end of its inode: no fragment, its size, and then that of its block.
    before, mark, after = data.partition(struct.pack("<iII", -1, 0, 4096))
    with pytest.raises(UsageError, match="a block has the wrong size"):
        convert(before + mark + struct.pack("<I", 4097) + after[4:], tmp_path)


def test_reading_the_tables_of_a_squashfs_counts_as_work(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "_FREE_STEPS", 100)
    monkeypatch.setattr(streams, "_STEPS_A_BYTE", 0)
    convert(squashed([entry("x", mode=0o755)]), tmp_path)
    attributes = {f"user.{number}": b"" for number in range(50)}
    with pytest.raises(UsageError, match="looks like a bomb"):
        convert(squashed([entry("x", mode=0o755, attributes=attributes)]), tmp_path)


@pytest.fixture(scope="module", params=["tar", "squashfs"])
def archive(request, tmp_path_factory):
    files = [
        *(directory("etc"), entry("bin/x", b"data" * 99, mode=0o755, attributes={"user.a": b"1"})),
        *(symlink("lib", "bin"), hard_link("y", "bin/x"), entry("é" * 60, mtime=1.5)),
    ]
    if request.param == "tar":
        return layer(files).rstrip(b"\0") + bytes(1500)
    path = tmp_path_factory.mktemp("squashfs") / "it"
    plain = ["-noI", "-noD", "-noF", "-noX", "-nopad", "-mkfs-time", "0"]
    subprocess.run(["sqfstar", "-quiet", *plain, path], input=layer(files), check=True)
    return path.read_bytes()


@given(st.data())
@settings(max_examples=300)
def test_a_spoilt_archive_is_imported_or_refused(archive, data):
    spoilt = bytearray(archive)
    used = st.sampled_from([place for place, byte in enumerate(archive) if byte])
    places = st.builds(
        min, st.builds(int.__add__, used, st.integers(0, 3)), st.just(len(archive) - 1)
    )
    for place, byte in data.draw(st.lists(st.tuples(places, st.binary(min_size=1, max_size=1)))):
        spoilt[place] = byte[0]
    with tempfile.TemporaryDirectory() as name, patch.object(sources, "ROOT_SIZE", 64 << 20):
        Path(name, "it").write_bytes(with_checksums(spoilt))
        try:
            sources.Conversion(Path(name, "disk"), lambda _: None).run(f"{name}/it", "", "it")
        except UsageError as error:
            assert spoilt != archive
            assert str(error).startswith("cannot import it: ")
            assert str(error).isprintable()
