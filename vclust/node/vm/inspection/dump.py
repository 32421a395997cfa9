"""Writes a VM's memory into a file of the client's.

QEMU writes into a pipe. So the file can be sparse, and closing the pipe ends a dump that nobody
waits for, which QEMU has no command for.
"""

import asyncio
import os
import select
from pathlib import Path
from typing import BinaryIO

from ....images.blobs import Progress
from ....jobs.shared_storage import check_shared
from ....model.errors import VclustError, os_errors_as
from ....protocol.envelope import Working
from ....protocol.inspection_calls import DumpMemory
from ....protocol.peer import SendUpdate
from ....system.debug_log import ignored
from ....system.files import path_for_children
from ....system.loop import uninterrupted
from ....vm.qemu.process import QemuFailed, QemuProcess

_ZEROS = bytes(1 << 16)
_PROGRESS_SECONDS = 0.5
_SILENCE_SECONDS = 60


async def write_dump(
    qemu: QemuProcess, host: str, call: DumpMemory, send_update: SendUpdate
) -> None:
    """Dump its memory.

    QEMU stops a VM that runs for as long as this takes, and leaves any other as it is.
    """
    await asyncio.to_thread(check_shared, path := Path(call.file), host)
    resumed = qemu.expect("RESUME")
    try:
        if (await qemu.execute("query-dump"))["status"] == "active":
            raise VclustError("the VM is being dumped already.", "Try again when that is done.")
        was_running = (await qemu.execute("query-status"))["running"]
        with os_errors_as(VclustError, f"cannot write in {path.parent}"):
            await _receive(qemu, path, call.offset, send_update)
        if (await qemu.execute("query-dump"))["status"] != "completed":
            raise QemuFailed("QEMU did not finish the dump.")
        if was_running:  # QEMU closes the pipe first
            await asyncio.wait([resumed], timeout=_SILENCE_SECONDS)
    except BaseException:
        with ignored(OSError):  # its client may have been killed
            await asyncio.to_thread(path.unlink)
        raise
    finally:
        resumed.cancel()


async def _receive(qemu: QemuProcess, path: Path, offset: int, send_update: SendUpdate) -> None:
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as pipe:
        with open(writer, "wb"):
            target = f"file:{path_for_children(writer)}"
            start = qemu.execute("dump-guest-memory", protocol=target, paging=False, detach=True)
            await uninterrupted(start)
        progress = Progress()
        copy = asyncio.create_task(asyncio.to_thread(_copy, pipe, path, offset, progress))
        try:
            while not (await asyncio.wait([copy], timeout=_PROGRESS_SECONDS))[0]:
                send_update(Working(measure=progress.measure()))
        finally:
            progress.abandoned.set()
            await uninterrupted(asyncio.wait([copy]))
        copy.result()


def _copy(pipe: BinaryIO, path: Path, offset: int, progress: Progress) -> None:
    arrivals = select.poll()
    arrivals.register(pipe, select.POLLIN)
    with open(os.open(path, os.O_WRONLY | os.O_NOFOLLOW), "wb") as file:
        while not progress.abandoned.is_set():
            if not arrivals.poll(1000 * _SILENCE_SECONDS):
                raise QemuFailed(f"QEMU has written none of the dump for {_SILENCE_SECONDS} s.")
            if not (data := pipe.read(len(_ZEROS))):
                file.truncate(offset + progress.bytes)
                return
            if not _ZEROS.startswith(data):
                file.seek(offset + progress.bytes)
                file.write(data)
            progress.bytes += len(data)
