"""Runs a host's switch and its trunks on a loop and a thread of their own.

The node agent's main loop writes to shared storage, which can stall. Frames must go on meanwhile,
so nothing on this loop may block, use a file, or wait for the main loop. The debug log only queues.
"""

import asyncio
import socket
import threading
from collections.abc import Sequence
from pathlib import Path

from ..model.placement import Endpoint
from ..model.units import PortRange
from ..system.debug_log import debug
from ..system.loop import in_background
from .switch import Switch


class Forwarder:
    """The main loop's handle on the network's thread, which ends with the process."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(lambda _, facts: debug("the network's loop: %r", facts))
        self._switch = Switch(self._loop)
        threading.Thread(target=self._loop.run_forever, name="network", daemon=True).start()

    def connect(self, rank: int) -> int:
        """A descriptor for a QEMU, which takes the place of any earlier one on the rank's port."""
        ours, theirs = socket.socketpair()
        self._loop.call_soon_threadsafe(self._switch.plug, ours.detach(), rank)
        return theirs.detach()

    def listen(self, job_dir: Path, ports: PortRange | None) -> int:
        """Accept other hosts' trunks, with the job's certificates. Return the TCP port."""
        from ..protocol import tls
        from .trunks import carry_frames

        listener, context = tls.listen(ports), tls.context(job_dir, server=True)
        work = tls.accept_all(listener, context, lambda far, _: carry_frames(self._switch, far))
        self._loop.call_soon_threadsafe(in_background, work)
        return int(listener.getsockname()[1])

    async def link(self, job_dir: Path, peers: Sequence[Endpoint]) -> None:
        """Open a trunk to each of those hosts."""
        from ..protocol import tls
        from .trunks import link

        work = link(self._switch, tls.context(job_dir, server=False), peers)
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))
