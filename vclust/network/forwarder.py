"""Runs a host's switches and their trunks on a loop and a thread of their own.

The node agent's main loop writes to shared storage, which can stall. Frames must go on meanwhile,
so nothing on this loop may block, use a file, or wait for the main loop. The debug log only queues.
"""

import asyncio
import select
import selectors
import socket
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ..model.hosts.placement import Endpoint
from ..model.net.fault import NetFault
from ..model.units import PortRange
from ..protocol.net_calls import Captured, SetNetwork
from ..system.debug_log import debug
from ..system.loop import in_background
from .switch import Switch

if TYPE_CHECKING:
    from .capture import CaptureBuffer
    from .layout import Layout
    from .shaper import Shaper
    from .trunks import Trunks

T = TypeVar("T")
_SELECT_LIMIT = 1024  # on the numbers of descriptors


class _PunctualSelector(selectors.EpollSelector):
    """epoll rounds a wait up to whole milliseconds, which a delay would show. select does not."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout and self.fileno() < _SELECT_LIMIT:
            select.select([self], [], [], timeout)
            timeout = 0
        return super().select(timeout)


class Forwarder:
    """The main loop's handle on the network's thread, which ends with the process."""

    def __init__(self, networks: Iterable[int] = (0,)) -> None:
        """It has a switch for each network with one of those numbers."""
        self._loop = asyncio.SelectorEventLoop(_PunctualSelector())
        self._loop.set_exception_handler(lambda _, facts: debug("the network's loop: %r", facts))
        self._switches = {number: Switch(self._loop, number) for number in networks}
        self._shaper: Shaper | None = None  # from the first fault on
        self._trunks: Trunks | None = None  # if a network spans hosts
        self._captures: dict[int, CaptureBuffer] = {}
        self._version = self._restarts = 0
        threading.Thread(target=self._loop.run_forever, name="network", daemon=True).start()

    @property
    def has_switch(self) -> bool:
        return bool(self._switches)

    def span(
        self, host: str, layouts: "Mapping[int, Layout]", on_fault: Callable[[str], None]
    ) -> None:
        """Have the networks with those layouts reach other hosts. Call it before `connect`.

        `on_fault` is called on the caller's loop, with a notice for the user.
        """
        from .trunks import Trunks

        caller = asyncio.get_running_loop()

        def tell(text: str) -> None:
            caller.call_soon_threadsafe(on_fault, text)

        self._trunks = Trunks(host, tell)
        for number, layout in layouts.items():
            self._trunks.add(self._switches[number], layout)

    def connect(self, rank: int, network: int = 0) -> int:
        """A descriptor for a QEMU, which takes the place of any earlier one on the rank's port."""
        ours, theirs = socket.socketpair()
        self._loop.call_soon_threadsafe(self._switches[network].plug, ours.detach(), rank)
        return theirs.detach()

    def set_faults(self, faults: Sequence[NetFault]) -> None:
        """Enforce those faults from now on, in the place of any others."""
        if faults and not self._shaper:
            from .shaper import Shaper

            self._shaper = Shaper(self._loop)
        self._loop.call_soon_threadsafe(self._enforce, tuple(faults))

    async def obey(self, order: SetNetwork, networks_of: Callable[[int], Iterable[int]]) -> None:
        """Return once the order holds, or a later one. `networks_of` gives those of a rank."""
        from .capture import CaptureBuffer

        if order.version > self._version:
            if self._shaper and order.restarts != self._restarts:
                self._loop.call_soon_threadsafe(self._shaper.restart_draws)
            self._version, self._restarts = order.version, order.restarts
            self.set_faults(order.faults)
            self._captures = {
                it.number: self._captures.get(it.number)
                or CaptureBuffer(it, (number for rank in it.ranks for number in networks_of(rank)))
                for it in order.captures
            }
        await self._on_loop(self._use_captures)

    async def take_captured(self, number: int) -> Captured | None:
        capture = self._captures.get(number)
        return await self._on_loop(capture.take) if capture else None

    async def begin_era(self, number: int) -> None:
        """Drop every frame that was sent before all hosts have begun the era of that number.

        This unplugs every QEMU, so new ones are connected afterwards.
        """

        def begin() -> None:
            if self._shaper:
                self._shaper.clear()
            for switch in self._switches.values():
                switch.begin_era(number)

        await self._on_loop(begin)

    async def traffic(self) -> Mapping[int, tuple[int, int]]:
        """The bytes that each rank's latest QEMU has received and sent, on all switches."""

        def count() -> dict[int, tuple[int, int]]:
            found: dict[int, tuple[int, int]] = {}
            for switch in self._switches.values():
                for rank, port in switch.of_rank.items():
                    received, sent = found.get(rank, (0, 0))
                    found[rank] = received + port.bytes_out, sent + port.bytes_in
            return found

        return await self._on_loop(count)

    def listen(self, job_dir: Path, ports: PortRange | None) -> int:
        """Accept other hosts' trunks, with the job's certificates. Return the TCP port, or 0."""
        if not self._trunks:
            return 0
        from ..protocol import tls

        listener, context = tls.listen(ports), tls.context(job_dir, server=True)
        work = tls.accept_all(listener, context, self._trunks.accept)
        self._loop.call_soon_threadsafe(in_background, work)
        return int(listener.getsockname()[1])

    async def link(self, job_dir: Path, endpoints: Sequence[Endpoint]) -> None:
        """Learn where the other hosts are, and open this one's part of each network's tree."""
        if not self._trunks:
            return
        from ..protocol import tls

        context = tls.context(job_dir, server=False)
        work = self._trunks.link(context, {it.host: it for it in endpoints})
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    async def _on_loop(self, function: Callable[[], T]) -> T:
        """Call it on the network's loop, after all that has been sent there."""

        async def call() -> T:
            return function()

        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call(), self._loop))

    def _enforce(self, faults: Sequence[NetFault]) -> None:
        if self._shaper:
            self._shaper.set_faults(faults)
        for switch in self._switches.values():
            switch.shaper = self._shaper if faults else None

    def _use_captures(self) -> None:
        for switch in self._switches.values():
            switch.captures = tuple(self._captures.values())
