"""Runs on each host, and keeps its node agent for as long as the launcher's connection lasts.

Arguments: the job's directory, the launcher's address and port, and this host's index.
"""

import asyncio
import os
import signal
import sys
from collections.abc import AsyncIterator
from typing import Any

from ...config.settings import load_settings
from ...jobs.cluster_dir import clear_dead_agents
from ...jobs.directory import JobDirectory
from ...model.errors import VclustError
from ...protocol import envelope, tls
from ...system import spawn
from ...system.children import Children
from ...system.debug_log import ignored
from ...system.loop import lines_of, read_pipe
from ...system.processes import descendants, terminate, unmarked_environment
from . import launch_protocol
from .launch_protocol import Brief, Report, Usage
from .remote import directory_in

_FLUSH_SECONDS = 2


async def _pass_orders(far: AsyncIterator[bytes], agent: asyncio.WriteTransport) -> None:
    async for line in far:
        if line == launch_protocol.END:
            return
        if not agent.is_closing():
            agent.write(line + b"\n")


async def _pass_output(agent: asyncio.StreamReader, far: asyncio.StreamWriter) -> None:
    while data := await agent.read(1 << 16):
        if not far.is_closing():
            far.write(data.replace(launch_protocol.END, b""))


async def _supervise(
    lines: AsyncIterator[bytes], writer: asyncio.StreamWriter, brief: Brief
) -> int:
    """Run the node agent, and return its exit code once nothing that it started is left."""
    os.environ.update(brief.variables)
    loop, children = asyncio.get_running_loop(), Children()
    # In its own session, it can tidy up after a KILL for this process's group.
    argv = [*spawn.module("vclust.node"), *brief.arguments]
    agent = spawn.start_piped(argv, unmarked_environment())
    exited = children.watch(agent)
    stdin, _ = await loop.connect_write_pipe(asyncio.Protocol, agent.stdin)
    orders = asyncio.create_task(_pass_orders(lines, stdin))
    output = asyncio.create_task(_pass_output(await read_pipe(agent.stdout), writer))
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        loop.add_signal_handler(number, orders.cancel)
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # a scheduler's warnings, for the launcher
        loop.add_signal_handler(number, lambda: None)
    events: list[asyncio.Future[Any]] = [orders, exited]
    await asyncio.wait(events, return_when=asyncio.FIRST_COMPLETED)
    stdin.close()
    await asyncio.wait([exited], timeout=brief.stop_seconds)
    children.send_signal(agent, signal.SIGKILL)
    await asyncio.wait([exited], timeout=_FLUSH_SECONDS)
    terminate(descendants, brief.grace)
    if agent.returncode:
        with ignored(VclustError, OSError):
            clear_dead_agents(load_settings().local_dir)
    await asyncio.wait([output], timeout=_FLUSH_SECONDS)
    return exited.result() if exited.done() else -signal.SIGKILL


async def _serve(directory: JobDirectory, address: str, port: int, index: int) -> None:
    directory.await_key()
    context = tls.context(directory.path, server=False)
    try:
        reader, writer = await tls.connect(context, address, port, b"%d\n" % index)
    except OSError as error:
        raise VclustError(f"this host cannot reach the job's launcher at {error}") from None
    if brief := await anext(lines := lines_of(reader), None):
        code = await _supervise(lines, writer, envelope.read(brief, Brief))
        with ignored(OSError):
            writer.write(b"\n" + launch_protocol.END + envelope.line(Report(code, Usage.own())))
            writer.close()
            await asyncio.wait_for(writer.wait_closed(), _FLUSH_SECONDS)


def main() -> None:
    directory, address = directory_in(sys.argv[1]), sys.argv[2]
    spawn.adopt_orphans()
    try:
        work = _serve(directory, address, *map(int, sys.argv[3:5]))
        asyncio.new_event_loop().run_until_complete(work)
    except (VclustError, OSError) as error:
        with ignored(OSError):
            os.write(2, os.fsencode(f"{error}\n"))
        os._exit(VclustError.status)
    os._exit(0)


if __name__ == "__main__":
    main()
