"""Starts a shim on each host, and is to the launcher what srun is under Slurm.

After a `Setup`, its stdin goes to every node agent, and their lines come
out on its stdout. Its argument is the descriptor of the port that the shims call.
"""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator
from pathlib import Path

from msgspec.structs import replace

from ...jobs.cluster_dir import clear_abandoned
from ...model.errors import VclustError
from ...protocol import envelope, events, tls
from ...protocol.peer import Stream
from ...system import spawn
from ...system.children import Children
from ...system.debug_log import ignored
from ...system.loop import lines_of, read_pipe
from ...system.machine.resources import allow_many_files
from ...system.records import write_record
from . import launch_protocol
from .launch_protocol import Report, Setup, Usage

_STARTING_AT_ONCE = 32
_EXIT_SECONDS = 2  # for a launcher, once its shim has ended


class _Fanout:
    def __init__(self, setup: Setup) -> None:
        loop = asyncio.get_running_loop()
        self._setup = setup
        self._children = Children()
        self._turn = asyncio.Semaphore(_STARTING_AT_ONCE)
        self._arrivals: list[asyncio.Future[Stream]] = [
            loop.create_future() for _ in setup.commands
        ]
        self._ending: asyncio.Future[None] = loop.create_future()
        self._orders = b""  # so far, for shims that are still to come
        self._writers: list[asyncio.StreamWriter] = []
        self.usage = Usage()  # on other hosts

    async def run(self, orders: AsyncIterator[bytes], listener: socket.socket) -> None:
        job_dir = Path(self._setup.job_dir)
        self._server = asyncio.create_task(
            tls.accept_all(listener, tls.context(job_dir, server=True), self._admit)
        )
        hosts = [
            asyncio.create_task(self._run_host(host, argv, arrival))
            for (host, argv), arrival in zip(
                self._setup.commands.items(), self._arrivals, strict=True
            )
        ]
        async for line in orders:
            self._send(line)
        self._send(launch_protocol.END)
        self._ending.set_result(None)
        await asyncio.wait(hosts, timeout=2 * self._setup.brief.stop_seconds)

    def _send(self, line: bytes) -> None:
        self._orders += (data := line + b"\n")
        for writer in self._writers:
            if not writer.is_closing():
                writer.write(data)

    def _fail(self, text: str) -> None:
        if not self._ending.done():
            events.tell(events.Failed(text))

    async def _admit(self, stream: Stream, greeting: bytes) -> None:
        try:
            self._arrivals[int(greeting)].set_result(stream)
        except (ValueError, IndexError, asyncio.InvalidStateError):
            stream[1].close()
        if all(arrival.done() for arrival in self._arrivals):
            self._server.cancel()

    async def _run_host(
        self, host: str, argv: list[str], arrival: "asyncio.Future[Stream]"
    ) -> None:
        advice = "`launcher` in batch.yaml says how vclust reaches a job's other hosts"
        async with self._turn:
            if self._ending.done():
                return
            try:
                child = spawn.start(
                    argv, stdout=spawn.PIPE, stderr=spawn.MERGED, parent_death=signal.SIGTERM
                )
            except OSError as error:
                self._fail(f"cannot run {argv[0]} for {host}: {error.strerror}. {advice}.")
                return
            exited, said = self._children.watch(child), bytearray()
            listening = asyncio.create_task(_keep_last(await read_pipe(child.stdout), said))
            await asyncio.wait((arrival, exited, self._ending), return_when=asyncio.FIRST_COMPLETED)
        if arrival.done():
            await self._relay(host, arrival.result())
            await asyncio.wait([exited], timeout=_EXIT_SECONDS)
        elif exited.done():
            await asyncio.wait([listening], timeout=1)
            how = spawn.describe_exit(exited.result()) + spawn.excerpt(bytes(said))
            hint = "" if host == self._setup.near else f" ({advice})"
            self._fail(f"no node agent started on {host}{hint}. {os.path.basename(argv[0])} {how}")
        for number in (signal.SIGTERM, signal.SIGKILL):
            self._children.send_signal(child, number)
            await asyncio.wait([exited], timeout=1)

    async def _relay(self, host: str, stream: Stream) -> None:
        reader, writer = stream
        variables = self._setup.brief.variables | {launch_protocol.HOST_VARIABLE: host}
        writer.write(envelope.line(replace(self._setup.brief, variables=variables)) + self._orders)
        self._writers.append(writer)
        other, fault = b"", f"the node agent on {host} has gone, or its host has."
        async for line in lines_of(reader):
            if line.startswith(launch_protocol.END):
                report = envelope.read(line[1:], Report)
                how = spawn.describe_exit(report.code) + spawn.excerpt(other)
                fault = f"the node agent on {host} {how}"
                if host != self._setup.near:  # the launcher counts its own descendants
                    self.usage += report.usage
                break
            if line.startswith(b"{"):
                with ignored(OSError):
                    os.write(1, line + b"\n")
            else:
                other = (other + line + b"\n")[-4096:]
        writer.close()
        self._fail(fault)


async def _keep_last(reader: asyncio.StreamReader, kept: bytearray) -> None:
    while data := await reader.read(4096):
        kept[:] = (kept + data)[-4096:]


async def _serve() -> None:
    orders = lines_of(await read_pipe(sys.stdin.buffer))
    if not (first := await anext(orders, None)):
        return
    setup = envelope.read(first, Setup)
    fanout, cluster_dir = _Fanout(setup), Path(setup.cluster_dir)
    await fanout.run(orders, socket.socket(fileno=int(sys.argv[1])))
    with ignored(VclustError):
        write_record(cluster_dir / launch_protocol.FAR_USAGE, fanout.usage, durable=False)
    # If the launcher has been killed, no other command may come to this host to tidy up.
    clear_abandoned([cluster_dir], setup.brief.grace)


def main() -> None:
    allow_many_files()
    asyncio.new_event_loop().run_until_complete(_serve())
    os._exit(0)


if __name__ == "__main__":
    main()
