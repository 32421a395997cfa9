"""Copies a VM's memory and the state of its devices into a checkpoint.

Most of it can be copied ahead, while the VM runs. QEMU then sends again each page that has been
written since the start, once the VM is paused.
"""

import asyncio
import os
import socket
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from ....checkpoints.packing import CHUNK, Packer
from ....images.blobs import Progress
from ....system.debug_log import ignored
from ....system.loop import in_thread
from ....vm.qemu.process import QemuFailed, QemuProcess

# The stream is throttled when this much is left. Linux keeps its table of pages at the end of the
# memory, so that is never all zeros, which QEMU would skip before anybody could stop it.
_TAIL = 16 << 20
_PAGE = 4096
_SAMPLES = 1021  # a prime, so that they keep in step with nothing


def estimate_zeros(pid: int, sizes: Iterable[int]) -> int:
    """How many bytes are zero in a QEMU's blocks of memory of these sizes, from a sample."""
    import psutil

    unseen, zeros = list(sizes), 0
    with ignored(OSError, psutil.Error), open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for region in psutil.Process(pid).memory_maps(grouped=False):
            if region.size in unseen and region.perms.startswith("rw-"):
                start, step = int(region.addr.partition("-")[0], 16), region.size // _SAMPLES
                places = range(start, start + step * _SAMPLES, step)
                pages = (os.pread(memory.fileno(), _PAGE, at - at % _PAGE) for at in places)
                zeros += step * sum(page == bytes(_PAGE) for page in pages)
                unseen.remove(region.size)
    return zeros + sum(unseen)


class MemoryCopy:
    """One try. If `is_outdated`, QEMU has finished before the cluster was paused, and gone on."""

    def __init__(
        self, qemu: QemuProcess, directory: Path, progress: Progress, stall_seconds: float
    ) -> None:
        self._qemu = qemu
        self._packer = Packer(directory, progress)
        self._stall_seconds = stall_seconds
        self._thread = ThreadPoolExecutor(1)  # all VMs of a host are copied ahead at once
        self._copying: asyncio.Task[None] | None = None
        self._is_ahead = self.is_outdated = False

    async def copy_ahead(self, size: int) -> None:
        """Return when little is left of a memory of that many MiB."""
        # It begins in a pause, or an emulated CPU before QEMU 9 could write pages unnoticed.
        await self._qemu.execute("stop")
        self._is_ahead, is_near = True, asyncio.get_running_loop().create_future()
        self._copying = asyncio.create_task(self._copy(is_near, min(max(size // 512, 1), 4)))
        await asyncio.wait([self._copying, is_near], return_when=asyncio.FIRST_COMPLETED)
        if self._copying.done():
            self._copying.result()

    def expect_pause(self) -> None:
        self._is_ahead = False

    async def finish(self) -> None:
        """Take the rest from the paused VM."""
        if self._copying:
            await self._qemu.throttle(False)
        self._copying = self._copying or asyncio.create_task(self._copy())
        await asyncio.shield(self._copying)

    def seal(self) -> str:
        return self._packer.seal()

    async def close(self) -> None:
        if self._copying and self._copying.cancel():
            await asyncio.wait([self._copying])
        if self._copying and not self._copying.cancelled():
            self._copying.exception()  # which is of no interest now
        await in_thread(self._tidy)

    def _tidy(self) -> None:
        self._thread.shutdown()
        with ignored(OSError):  # the disk is full
            self._packer.close()

    async def _copy(self, is_near: "asyncio.Future[None] | None" = None, step: int = 64) -> None:
        qemu, loop = self._qemu, asyncio.get_running_loop()
        has_begun = qemu.expect("MIGRATION", status="active")
        try:
            async with qemu.migrating(without_memory=False) as stream:
                stream.settimeout(self._stall_seconds)
                if is_near:
                    with self._awaiting_qemu():
                        await asyncio.wait_for(has_begun, self._stall_seconds)
                    await qemu.execute("cont")
                while await loop.run_in_executor(self._thread, self._take, stream, step):
                    if is_near and not is_near.done() and await self._remaining() <= _TAIL:
                        await qemu.throttle(True)
                        is_near.set_result(None)
        finally:
            has_begun.cancel()
        if self._is_ahead:
            self.is_outdated = True
            await qemu.execute("cont")

    @contextmanager
    def _awaiting_qemu(self) -> Iterator[None]:
        """A timeout is an OSError, and would be taken for a fault of the checkpoint's disk."""
        try:
            yield
        except TimeoutError:
            raise QemuFailed(f"QEMU has sent nothing for {self._stall_seconds:g} s.") from None

    async def _remaining(self) -> int:
        return int((await self._qemu.execute("query-migrate")).get("ram", {}).get("remaining", 0))

    def _take(self, stream: socket.socket, count: int) -> bool:
        """Pack that many chunks, and say whether there are more."""
        for _ in range(count):
            view, size = memoryview(data := bytearray(CHUNK)), 0
            with self._awaiting_qemu():
                while size < CHUNK and (more := stream.recv_into(view[size:])):
                    size += more
            self._packer.add(data if size == CHUNK else data[:size])
            if size < CHUNK:
                return False
        return True
