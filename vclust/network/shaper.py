"""Enforces the network's faults on one host: drops frames, and holds them until they are due.

A frame takes up to two lanes. The first is its sender's card, on the sender's host, where a rate
that all receivers share holds. The second is the link to one receiver, on that receiver's host,
where all other faults do. So no host has to know which rank an address of another host is.
"""

import asyncio
import heapq
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, cast

from ..model.net.fault import NetFault
from .draws import Draws
from .frames import frames_in, is_for_group, resolves_address
from .rules import UNTOUCHED, Rules, Treatment
from .switch import Inlet, Outlet, Port

MAX_HELD_IN_LANE = 16 << 20
MAX_HELD = 64 << 20
OVERHEAD = 256  # the memory that a held frame takes besides its bytes
# What waits for a rate is limited to the larger of these. With less, the lane runs dry whenever
# an emulated guest stalls.
_BACKLOG_SECONDS = 0.5
_BACKLOG_BITS = 8 * (16 << 10)


class _Lane:
    """The card on `port`, or the link from `sender` to `port`."""

    __slots__ = ("free_at", "held", "is_card", "port", "sender", "treatment")

    def __init__(self, sender: int, port: Port, treatment: Treatment) -> None:
        self.sender, self.port, self.treatment = sender, port, treatment
        self.is_card = sender == port.rank
        self.free_at = 0.0  # when its rate has carried all that it has taken
        self.held = 0


class _Held(NamedTuple):
    due: float
    turn: int
    arrived: float
    lane: _Lane
    frame: bytes
    ports: Sequence[Outlet]  # that it goes to


class Shaper:
    """The frames that faults hold back on this host, for all of its switches."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._rules = Rules(())
        self._draws = Draws()
        self._lanes: dict[tuple[int, Port], _Lane | None] = {}
        self._queue: list[_Held] = []  # a heap
        self._turns = itertools.count()
        self._timer: asyncio.TimerHandle | None = None
        self.held = 0

    def set_faults(self, faults: Sequence[NetFault]) -> None:
        """Enforce these faults. Held frames fare as if they had arrived under them."""
        self._rules = Rules(faults)
        self._draws.keep_only(faults)
        self._lanes = {
            key: lane
            for key, lane in self._lanes.items()
            if lane and lane.treatment == self._treatment(*key)
        }
        kept, waiting, self._queue = set(self._lanes.values()), self._queue, []
        for held in sorted(waiting, key=lambda it: it.turn):
            if (old := held.lane) in kept:
                heapq.heappush(self._queue, held)
                continue
            self.held -= len(held.frame) + OVERHEAD
            lane = self._lane(old.sender, old.port) or _Lane(old.sender, old.port, UNTOUCHED)
            has_survived = lane.treatment.loss == old.treatment.loss
            self._admit(lane, held.frame, held.ports, held.arrived, has_survived)
        self._release(more_room=MAX_HELD)

    def restart_draws(self) -> None:
        self._draws.keep_only(())

    def clear(self) -> None:
        """Drop all that is held, and begin anew."""
        self._lanes, self._queue, self.held = {}, [], 0
        self.restart_draws()

    def intercept(self, origin: Inlet, run: bytes, ports: Sequence[Outlet]) -> Sequence[Outlet]:
        """Take the run for the ports to which a fault applies. Return the others."""
        sender, now = origin.sender, self._loop.time()
        if not origin.is_trunk and (card := self._lane(sender, cast(Port, origin))):
            for frame in frames_in(run):
                self._admit(card, frame, ports, now)
            ports = []
        else:
            ports = self._enter_links(sender, run, ports, now)
        self._set_timer()
        return ports

    def _enter_links(
        self, sender: int, run: bytes, ports: Sequence[Outlet], at: float
    ) -> list[Outlet]:
        """Return the ports whose links have no fault, and the trunks."""
        untouched = []
        for port in ports:
            if port.is_trunk or not (link := self._lane(sender, cast(Port, port))):
                untouched.append(port)
            elif not link.treatment.is_severed:
                for frame in frames_in(run):
                    self._admit(link, frame, (port,), at)
        return untouched

    def _treatment(self, sender: int, port: Port) -> Treatment:
        if sender == port.rank:
            return self._rules.of_card(sender)
        return self._rules.of_link(sender, port.sender)

    def _lane(self, sender: int, port: Port) -> _Lane | None:
        """The lane from a sender to a port, or None if no fault applies."""
        if (key := (sender, port)) not in self._lanes:
            treatment = self._treatment(sender, port)
            self._lanes[key] = None if treatment == UNTOUCHED else _Lane(sender, port, treatment)
        return self._lanes[key]

    def _admit(
        self, lane: _Lane, frame: bytes, ports: Sequence[Outlet], at: float, is_spared: bool = False
    ) -> None:
        """Hold the frame, or drop it. One that `is_spared` has passed the lane's loss already."""
        is_cut, is_severed, loss, rate, delay = lane.treatment
        due, size = at, len(frame) + OVERHEAD
        if resolves_address(frame):
            is_cut, loss, rate, delay = is_severed, None, None, None
        if is_cut or (loss and not is_spared and self._is_lost(loss, lane, frame)):
            return
        if lane.held + size > MAX_HELD_IN_LANE or self.held + size > MAX_HELD:
            return
        if rate:
            if lane.free_at - at > max(_BACKLOG_SECONDS, _BACKLOG_BITS / rate.rate):
                return
            due = lane.free_at = max(lane.free_at, at) + 8 * len(frame) / rate.rate
        if delay:
            due += delay.delay
            if delay.jitter:
                due += delay.jitter * (2 * self._draw(delay, lane, frame) - 1)
        lane.held += size
        self.held += size
        heapq.heappush(self._queue, _Held(due, next(self._turns), at, lane, frame, ports))

    def _is_lost(self, loss: NetFault, lane: _Lane, frame: bytes) -> bool:
        return 100 * self._draw(loss, lane, frame) < loss.percent

    def _draw(self, fault: NetFault, lane: _Lane, frame: bytes) -> float:
        """A guest's kernel multicasts when it likes, so those frames have numbers of their own."""
        link = lane.port.network, lane.sender, lane.port.sender, is_for_group(frame)
        return self._draws.draw(fault, link)

    def _release(self, more_room: int = 0) -> None:
        """Send all that is due, unless its QEMU, or one that it was meant for, has gone."""
        batches: dict[tuple[Outlet, int], list[bytes]] = defaultdict(list)
        now = self._loop.time()
        while self._queue and self._queue[0].due <= now:
            due, _, arrived, lane, frame, ports = heapq.heappop(self._queue)
            lane.held -= len(frame) + OVERHEAD
            self.held -= len(frame) + OVERHEAD
            if not lane.port.is_plugged_since(arrived):
                continue
            if lane.is_card:
                still_there = [port for port in ports if port.is_plugged_since(arrived)]
                ports = self._enter_links(lane.sender, frame, still_there, due)
            for port in ports:
                batches[port, lane.sender].append(frame)
        for (port, sender), frames in batches.items():
            port.send(sender, frames, more_room)
        self._set_timer()

    def _set_timer(self) -> None:
        if self._queue and not (self._timer and self._timer.when() <= self._queue[0].due):
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(self._queue[0].due, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._release()
