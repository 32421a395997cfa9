"""Packed files: a series of chunks, each of them zeros, as it is, or compressed.

A chunk is a kind (1 byte), its size (4), the length of what follows (4), and that. Each is
compressed by itself, so that several cores can work on one file, in both directions.
"""

import hashlib
import os
import struct
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import BinaryIO

from ..images import blobs
from ..system.zstd import zstd

Bytes = bytes | bytearray
SUFFIX = "packed"
CHUNK = 1 << 20
_HEADER = struct.Struct("!BII")
_ZEROS = bytes(CHUNK)
_SAMPLE = 4 << 10
_ALWAYS_COMPRESSED = 128 << 20  # of each file. That much takes no time to speak of
_SYNCED_AT_ONCE = 32 << 20
_CORES = min(len(os.sched_getaffinity(0)), 16)
_AHEAD = 2 * _CORES + 4  # chunks of one file that are under way
_coders = ThreadPoolExecutor(_CORES)


class _Kind(IntEnum):
    ZEROS = 0
    PLAIN = 1
    ZSTD = 2


class _Pace:
    """The time that one kind of work has taken for each byte."""

    def __init__(self) -> None:
        self._bytes, self._seconds = 0, 0.0

    def note(self, count: int, seconds: float) -> None:
        self._bytes += count
        self._seconds += seconds

    @property
    def each(self) -> float:
        return self._seconds / max(self._bytes, 1)


class Packer:
    """Writes a packed file. Threads compress, write and sync it while more is being added."""

    def __init__(self, directory: Path, progress: blobs.Progress) -> None:
        self._path = directory / f".{os.urandom(6).hex()}"
        self._file = self._path.open("xb")
        self._progress = progress
        self._hash = hashlib.sha256()
        self._writer, self._syncer = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._writes: deque[Future[None]] = deque()
        self._sync = self._syncer.submit(lambda: None)
        self._added = self._unsynced = 0
        self._compressing, self._storing = _Pace(), _Pace()

    def add(self, data: Bytes) -> None:
        """Add at most CHUNK bytes."""
        if self._progress.abandoned.is_set():
            raise InterruptedError
        is_quicker = self._compressing.each / _CORES < self._storing.each
        chunk = _coders.submit(self._encode, data, is_quicker or self._added < _ALWAYS_COMPRESSED)
        self._writes.append(self._writer.submit(self._write, chunk, len(data)))
        self._added += len(data)
        if len(self._writes) > _AHEAD:
            self._writes.popleft().result()

    def seal(self) -> str:
        """Make the file durable, and return its name."""
        while self._writes:
            self._writes.popleft().result()
        self._sync.result()
        self._file.flush()
        os.fsync(self._file.fileno())
        return blobs.seal(self._path, SUFFIX, self._hash.hexdigest())

    def close(self) -> None:
        """Remove the file, unless it is sealed."""
        self._writer.shutdown(cancel_futures=True)
        self._syncer.shutdown()
        self._path.unlink(missing_ok=True)
        self._file.close()

    def _encode(self, data: Bytes, may_compress: bool) -> tuple[_Kind, Bytes]:
        if _ZEROS.startswith(data):
            return _Kind.ZEROS, b""
        if may_compress and _looks_compressible(data):
            begun, small = time.monotonic(), zstd.compress(data, 1)
            self._compressing.note(len(data), time.monotonic() - begun)
            if len(small) < len(data):
                return _Kind.ZSTD, small
        return _Kind.PLAIN, data

    def _write(self, chunk: "Future[tuple[_Kind, Bytes]]", size: int) -> None:
        kind, data = chunk.result()
        for part in (_HEADER.pack(kind, size, len(data)), data):
            self._hash.update(part)
            begun = time.monotonic()
            self._file.write(part)
            self._storing.note(0, time.monotonic() - begun)
        self._progress.bytes += len(data)
        self._unsynced += len(data)
        if self._unsynced >= _SYNCED_AT_ONCE and self._sync.done():
            self._sync.result()
            self._sync, self._unsynced = self._syncer.submit(self._sync_some, self._unsynced), 0

    def _sync_some(self, count: int) -> None:
        """The page cache would hide the disk's speed, and leave all the waiting to the end."""
        begun = time.monotonic()
        os.fdatasync(self._file.fileno())
        self._storing.note(count, time.monotonic() - begun)


def _looks_compressible(data: Bytes) -> bool:
    sample = b"".join(data[at : at + _SAMPLE] for at in range(0, len(data), CHUNK // 8))
    return len(zstd.compress(sample, 1)) < 0.9 * len(sample)


def pack(read: Callable[[int], bytes], directory: Path, progress: blobs.Progress) -> str:
    with closing(Packer(directory, progress)) as packer:
        while data := read(CHUNK):
            packer.add(data)
        return packer.seal()


def pack_file(path: Path | str, directory: Path, progress: blobs.Progress) -> str:
    with open(path, "rb") as file:
        return pack(file.read, directory, progress)


def is_packed(path: Path | str) -> bool:
    return str(path).endswith(f".{SUFFIX}")


def content(path: Path | str) -> Iterator[bytes]:
    """A checkpoint's file in pieces, whether it is packed or not."""
    with open(path, "rb") as file:
        if not is_packed(path):
            yield from iter(partial(file.read, CHUNK), b"")
            return
        ahead: deque[Future[bytes]] = deque()
        while header := file.read(_HEADER.size):
            kind, size, length = _HEADER.unpack(header)
            ahead.append(_coders.submit(_decode, kind, size, file.read(length)))
            if len(ahead) > _AHEAD:
                yield ahead.popleft().result()
        yield from map(Future.result, ahead)


def unpack(path: Path | str, target: BinaryIO) -> None:
    """Write a file's content, with holes for its zeros."""
    for data in content(path):
        if _ZEROS.startswith(data):
            target.seek(len(data), os.SEEK_CUR)
        else:
            target.write(data)
    target.truncate()


def _decode(kind: int, size: int, data: bytes) -> bytes:
    if kind == _Kind.ZSTD:
        return zstd.decompress(data)
    return data if kind == _Kind.PLAIN else _ZEROS[:size]
