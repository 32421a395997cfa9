"""One round: its jobs and its faults, each on a thread."""

import math
import threading
import time
from collections import defaultdict
from contextlib import nullcontext

from vclust.model.errors import Cause

from .faults import KINDS, Missed
from .plan import STAGES
from .works import PLAYERS_BY_WORK


class Injection(threading.Thread):
    def __init__(self, game, plan):
        super().__init__(daemon=True)
        self.plan, self.kind = plan, KINDS[plan.kind]
        self._arena, self.target = game.arena, game.players[plan.job]
        self._lock = game.locks[self.kind.lock] if self.kind.lock else nullcontext()
        self.begun = self.ended = math.inf
        self.stage = self.victim = self.error = None  # no victim: it has missed
        self.settled = threading.Event()  # healed, or left as it is

    def __str__(self):
        return f"{self.plan.kind} of {self.victim:.70}, while {self.target.tag} was {self.stage}"

    def run(self):
        try:
            self.target.reached[self.plan.stage].wait()
            time.sleep(self.plan.delay)
            with self._lock:
                self._inject()
        except Missed:
            pass
        except Exception as error:  # the round fails by it
            self.error = error
        finally:
            self.ended = time.monotonic()
            self.settled.set()

    def _inject(self):
        if self.is_left and self.target.stage != "resting":
            raise Missed
        self.begun = time.monotonic()
        with self.kind.make(self._arena, self.target, self.plan.choice) as victim:
            self.victim, self.stage = victim, self.target.stage
            if self.is_left:
                self.settled.set()
                self.target.reached["over"].wait()
            elif self.kind.lasts:
                time.sleep(self.plan.seconds)

    @property
    def is_left(self):
        """Its victim stays stopped until vclust ends it."""
        return self.plan.stage == "resting"

    @property
    def causes(self):
        causes = set(self.kind.causes)
        is_full, is_grid = self.plan.kind == "full disk", self._arena.layout.scheduler == "grid"
        if is_full and "/home" in self.victim:  # no record can be written
            causes.add(Cause.LAUNCHER)
        elif is_full and is_grid:  # it makes a directory in /tmp for each process that it starts
            causes |= {Cause.LAUNCHER, Cause.NODE_AGENT}
        if is_full and not self._arena.is_site:  # a private etcd has its files in /tmp
            causes.add(Cause.ETCD)
        if is_grid and Cause.LAUNCHER in causes:
            causes.add(Cause.SCHEDULER)  # Grid Engine does not tell that death from a `qdel`
        return causes

    def touches(self, player):
        return self.kind.is_shared or self.target is player

    def overlaps(self, begun, ended):
        return self.begun <= ended and begun <= self.ended + self.kind.aftermath

    def may_end(self, player):
        stages = STAGES[1:] if self.kind.fatal_for(player.plan) else self.kind.fatal_in.split()
        spans = map(player.span, stages)
        return self.is_left or any(self.overlaps(*span) for span in spans)

    def may_disturb(self, call):
        is_open = self.kind.disturbs or (call.is_delicate and self.kind.causes)
        return bool(is_open) and self.overlaps(call.begun, call.ended)


class Game:
    def __init__(self, arena, plan, label):
        self.arena, self.plan, self.label = arena, plan, label
        self.locks = defaultdict(threading.Lock)
        self.players = [PLAYERS_BY_WORK[it.work](self, n) for n, it in enumerate(plan.jobs)]
        self._injections = [Injection(self, fault) for fault in plan.faults]

    def play(self):
        for player in self.players:
            player.equip()
        threads = [*self._injections, *self.players]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        for thread in threads:
            if thread.error:
                raise thread.error

    @property
    def faults(self):
        return [it for it in self._injections if it.victim]

    def faults_of(self, player):
        return [it for it in self.faults if it.touches(player)]

    def has_left_stopped(self, player):
        return any(it.is_left for it in self.faults_of(player))

    def await_faults(self, player, seconds):
        """False if one that touches it is still due. So a bystander sits through an outage."""
        deadline = time.monotonic() + seconds
        return all(
            it.settled.wait(deadline - time.monotonic())
            for it in self._injections
            if it.touches(player) and it.target.reached[it.plan.stage].is_set()
        )

    def await_company(self):
        for player in self.players if self.plan.is_together else ():
            player.reached["resting"].wait()

    def await_calm(self, player, call):
        """False if no passing fault can have been in that call's way."""
        near = [
            it
            for it in self._injections
            if it.touches(player) and not it.is_left and it.overlaps(call.begun, call.ended)
        ]
        for injection in near:
            injection.settled.wait(self.plan.deadline)
        return bool(near)
