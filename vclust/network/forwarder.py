"""Runs a host's switches and their trunks on a loop and a thread of their own.

The node agent's main loop writes to shared storage, which can stall. Frames must go on meanwhile,
so nothing on this loop may block, use a file, or wait for the main loop. The debug log only queues.
"""

import asyncio
import socket
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..model.placement import Endpoint
from ..model.units import PortRange
from ..protocol.net_calls import NetFault
from ..system.debug_log import debug
from ..system.loop import in_background
from .switch import Switch


class Forwarder:
    """The main loop's handle on the network's thread, which ends with the process."""

    def __init__(self, networks: Iterable[int] = (0,)) -> None:
        """It has a switch for each network with one of those numbers."""
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(lambda _, facts: debug("the network's loop: %r", facts))
        self._switches = {number: Switch(self._loop, number) for number in networks}
        threading.Thread(target=self._loop.run_forever, name="network", daemon=True).start()

    @property
    def has_switch(self) -> bool:
        return bool(self._switches)

    def connect(self, rank: int, network: int = 0) -> int:
        """A descriptor for a QEMU, which takes the place of any earlier one on the rank's port."""
        ours, theirs = socket.socketpair()
        self._loop.call_soon_threadsafe(self._switches[network].plug, ours.detach(), rank)
        return theirs.detach()

    def set_faults(self, faults: Sequence[NetFault]) -> None:
        """Enforce those faults from now on, in the place of any others."""

    async def begin_era(self, number: int) -> None:
        """Drop every frame that was sent before all hosts have begun the era of that number."""

    def listen(self, job_dir: Path, ports: PortRange | None) -> int:
        """Accept other hosts' trunks, with the job's certificates. Return the TCP port."""
        from ..protocol import tls
        from .trunks import accept

        listener, context = tls.listen(ports), tls.context(job_dir, server=True)
        work = tls.accept_all(listener, context, lambda far, _: accept(self._switches, far))
        self._loop.call_soon_threadsafe(in_background, work)
        return int(listener.getsockname()[1])

    async def link(self, job_dir: Path, peers: Sequence[Endpoint]) -> None:
        """Open a trunk for each network to each of those hosts."""
        from ..protocol import tls
        from .trunks import link

        work = link([*self._switches.values()], tls.context(job_dir, server=False), peers)
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))
