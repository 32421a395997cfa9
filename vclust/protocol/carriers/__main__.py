"""A carrier. Its argument is the job's directory, and it ends with its stdin, which is a socket."""

import asyncio
import os
import signal
import socket
import sys
from pathlib import Path

from ...system import codec
from ...system.debug_log import ignored
from ...system.loop import in_background
from ...system.machine.resources import allow_many_files
from .. import tls
from .packets import Destination, Kind, received, send


async def _serve(job_dir: Path) -> None:
    context, turn = tls.context(job_dir, server=False), asyncio.Semaphore(tls.CONNECTS_AT_ONCE)
    from_parent, parent = await asyncio.open_unix_connection(sock=socket.socket(fileno=0))
    writers: dict[int, asyncio.StreamWriter] = {}

    async def carry(number: int, to: Destination) -> None:
        try:
            async with turn:
                far, writers[number] = await tls.connect(context, to.address, to.port, to.greeting)
        except (OSError, UnicodeError) as error:
            kind = Kind.REFUSED if isinstance(error, ConnectionRefusedError) else Kind.FAILED
            send(parent, kind, number, str(error).encode())
            return
        send(parent, Kind.OPENED, number)
        with ignored(OSError):
            while data := await far.read(1 << 18):
                send(parent, Kind.DATA, number, data)
        writers.pop(number).close()
        send(parent, Kind.CLOSE, number)

    async for kind, number, payload in received(from_parent):
        if kind is Kind.OPEN:
            in_background(carry(number, codec.decode(payload, Destination)))
        elif (writer := writers.get(number)) and not writer.is_closing():
            if kind is Kind.DATA:
                writer.write(payload)
            else:
                writer.close()


if __name__ == "__main__":
    # A scheduler signals all of a job's processes, and its parent may need it after that.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    allow_many_files()
    asyncio.new_event_loop().run_until_complete(_serve(Path(sys.argv[1])))
    os._exit(0)
