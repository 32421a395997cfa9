"""Packed files: a series of chunks, each of them zeros, as it is, or compressed.

A chunk is a kind (1 byte), its size (4), the length of what follows (4), and that. Each is
compressed and hashed by itself, so that several cores can work on one file. A packed file's name
is the SHA-256 of those of its chunks.
"""

import hashlib
import os
import socket
import struct
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from enum import IntEnum
from itertools import islice, starmap
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ..images import blobs
from ..system.machine.resources import keep_freed_memory
from ..system.zstd import zstd

Bytes = bytes | bytearray
SUFFIX = "packed"
CHUNK = 1 << 20
_HEADER = struct.Struct("!BII")
_ZEROS = bytes(CHUNK)
_SAMPLE = 4 << 10
_ALWAYS_COMPRESSED = 128 << 20  # of each file. That much takes no time to speak of
_THOROUGH, _QUICK = 1, -2  # levels of Zstandard, for that much and for the rest
_SYNCED_AT_ONCE = 32 << 20
_CORES = min(len(os.sched_getaffinity(0)), 16)
_AHEAD = 2 * _CORES + 4  # chunks of one file that are under way
_coders = ThreadPoolExecutor(_CORES)


class _Kind(IntEnum):
    ZEROS = 0
    PLAIN = 1
    ZSTD = 2


class _Chunk(NamedTuple):
    header: bytes
    data: Bytes
    sha256: bytes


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
        keep_freed_memory()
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
        level = _THOROUGH if self._added < _ALWAYS_COMPRESSED else _QUICK if is_quicker else None
        chunk = _coders.submit(self._chunk, data, level)
        self._writes.append(self._writer.submit(self._write, chunk))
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

    def _chunk(self, data: Bytes, level: int | None) -> _Chunk:
        kind, stored = self._encode(data, level)
        found = hashlib.sha256(header := _HEADER.pack(kind, len(data), len(stored)))
        found.update(stored)
        return _Chunk(header, stored, found.digest())

    def _encode(self, data: Bytes, level: int | None) -> tuple[_Kind, Bytes]:
        if _ZEROS.startswith(data):
            return _Kind.ZEROS, b""
        if level and _looks_compressible(data):
            begun, small = time.monotonic(), zstd.compress(data, level)
            self._compressing.note(len(data), time.monotonic() - begun)
            if len(small) < len(data):
                return _Kind.ZSTD, small
        return _Kind.PLAIN, data

    def _write(self, chunk: "Future[_Chunk]") -> None:
        header, data, sha256 = chunk.result()
        self._hash.update(sha256)
        begun = time.monotonic()
        self._file.writelines((header, data))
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


def checksum(path: Path | str) -> str:
    """What a checkpoint's file should be named after, whether it is packed or not."""
    if not is_packed(path):
        return blobs.checksum(path)
    keep_freed_memory()
    with open(path, "rb") as file:
        fd, found = file.fileno(), hashlib.sha256()

        def of_chunk(place: range) -> bytes:
            data = os.pread(fd, _HEADER.size + len(place), place.start - _HEADER.size)
            return hashlib.sha256(data).digest()

        places = (place for _, _, place in _chunks(fd))
        while some := list(islice(places, 16 * _CORES)):
            found.update(b"".join(_coders.map(of_chunk, some)))
    return found.hexdigest()


def content(path: Path | str) -> Iterator[bytes]:
    """A checkpoint's file in pieces, whether it is packed or not."""
    with open(path, "rb") as file:
        for piece in _pieces(file, is_packed(path)):
            if isinstance(piece, range):
                piece = os.pread(file.fileno(), len(piece), piece.start)
            yield piece


def send(path: Path | str, stream: socket.socket) -> None:
    """Send a file's content to a blocking socket. What is plain does not pass this process."""
    with open(path, "rb") as file:
        for piece in _pieces(file, is_packed(path)):
            if isinstance(piece, range):
                stream.sendfile(file, piece.start, len(piece))
            else:
                stream.sendall(piece)


def unpack(path: Path | str, target: BinaryIO) -> None:
    """Write a file's content, with holes for its zeros."""
    for data in content(path):
        if _ZEROS.startswith(data):
            target.seek(len(data), os.SEEK_CUR)
        else:
            target.write(data)
    target.truncate()


def _chunks(fd: int) -> Iterator[tuple[int, int, range]]:
    """Each one's kind, its size, and the place of its data. A damaged file gives nonsense."""
    at = 0
    while header := os.pread(fd, _HEADER.size, at):
        kind, size, length = _HEADER.unpack(header.ljust(_HEADER.size))
        at += _HEADER.size + length
        yield kind, size, range(at - length, at)[:CHUNK]


def _pieces(file: BinaryIO, has_chunks: bool) -> Iterator[bytes | range]:
    """Each is content, or the place in the file that has it."""
    fd, end = file.fileno(), os.fstat(file.fileno()).st_size
    if not has_chunks:
        yield from (range(start, min(start + CHUNK, end)) for start in range(0, end, CHUNK))
        return
    keep_freed_memory()

    def begin(kind: int, size: int, place: range) -> "Future[bytes] | bytes | range":
        if kind == _Kind.ZSTD:
            return _coders.submit(zstd.decompress, os.pread(fd, len(place), place.start))
        return place if kind == _Kind.PLAIN else _ZEROS[:size]

    begun = starmap(begin, _chunks(fd))
    ahead = deque(islice(begun, _AHEAD))
    while ahead:
        piece = ahead.popleft()
        ahead.extend(islice(begun, 1))
        yield piece.result() if isinstance(piece, Future) else piece
