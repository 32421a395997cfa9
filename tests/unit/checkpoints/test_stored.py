"""Packed files, and a directory's owners."""

import io
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hypothesis import given, settings, strategies as st

from vclust.checkpoints import owner, packing
from vclust.images import blobs

MAKERS = {"zeros": bytes, "text": b"word ".__mul__, "noise": random.Random(1).randbytes}
SIZES = st.sampled_from([1, 4096, packing.CHUNK - 1, packing.CHUNK, packing.CHUNK + 1])


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(sorted(MAKERS)), SIZES), max_size=4))
def test_what_is_packed_comes_back_whole(parts):
    data = b"".join(MAKERS[kind](size) for kind, size in parts)
    with tempfile.TemporaryDirectory() as place, tempfile.TemporaryFile() as back:
        name = packing.pack(io.BytesIO(data).read, Path(place), blobs.Progress())
        (path,) = Path(place).iterdir()
        assert name == path.name == f"{packing.checksum(path)}.packed"
        packing.unpack(path, back)
        back.seek(0)
        assert back.read() == b"".join(packing.content(path)) == data
        noise = sum(size for kind, size in parts if kind == "noise")
        assert path.stat().st_size < noise + len(parts) * packing.CHUNK // 4 + 100


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.integers(0, 30) | st.integers(0), st.integers(1, 255), st.booleans())
def test_any_damage_changes_a_packed_files_checksum(place, change, is_cut):
    data = bytes(packing.CHUNK) + b"word " * 300_000
    with tempfile.TemporaryDirectory() as directory:
        name = packing.pack(io.BytesIO(data).read, Path(directory), blobs.Progress())
        stored = bytearray(Path(directory, name).read_bytes())
        stored[place % len(stored)] ^= change
        (path := Path(directory, "other.packed")).write_bytes(
            stored[: place % len(stored)] if is_cut else stored
        )
        assert not name.startswith(packing.checksum(path))


def test_past_its_start_a_file_is_compressed_only_if_that_is_quicker_than_the_disk(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(packing, "_ALWAYS_COMPRESSED", 0)
    data, sizes = b"word" * (packing.CHUNK // 4), []
    for compressing, storing in ((1000, 1), (1, 1000)):
        packer = packing.Packer(tmp_path, blobs.Progress())
        packer._compressing.note(1 << 30, compressing)
        packer._storing.note(1 << 30, storing)
        packer.add(data)
        sizes.append((tmp_path / packer.seal()).stat().st_size)
        packer.close()
    assert sizes[0] > len(data) > 100 * sizes[1]


def test_of_many_jobs_that_take_a_directory_at_once_one_gets_it(tmp_path):
    for round_ in range(1, 12):
        last = owner.owner_of(tmp_path)

        def take(token, last=last):
            return bool(owner.take(tmp_path, last, token, True, "/jobs/a:b"))

        with ThreadPoolExecutor(8) as pool:
            won = list(pool.map(take, "abcdefgh"))
        assert won.count(True) == 1
        assert owner.owner_of(tmp_path)[:4] == (
            round_,
            "abcdefgh"[won.index(True)],
            True,
            "/jobs/a:b",
        )
