"""One job as its user would run it, with a record of all that they saw."""

import json
import math
import shlex
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from tests.support.user import eventually

from . import census, ledger, supplies
from .calls import Call, Running
from .plan import STAGES

# A rank that had been started again would show another agent, or another boot.
_PROBE = "echo $VCLUST_RANK $PPID $(cat /proc/sys/kernel/random/boot_id) $(taskset -p $$)"
_TRIES = 4
_COLD_BOOT_SECONDS = 900
_PROLOG_SECONDS = 600  # for which vclust takes a silent host to be in its prolog


class Sighting(NamedTuple):
    call: Call
    ranks: frozenset[str]  # each one's identity
    cpus: int  # a mask
    network_ids: frozenset[int]


class Player(threading.Thread):
    """It asks `game`, the round, what is being done to its job. A subclass has the job's work."""

    def __init__(self, game, index):
        super().__init__(daemon=True)
        self._game, self._arena = game, game.arena
        self.plan = game.plan.jobs[index]
        self._deadline = game.plan.deadline
        # A job may wait for the whole life of another, and then 270 s for a silent node agent.
        self._queuing = 3 * self._deadline
        self._queuing += _PROLOG_SECONDS if self._arena.layout.profile else 0
        self._is_cold = "drive" in self.plan.stores  # and Debian then boots for minutes
        self._queuing += _COLD_BOOT_SECONDS if self._is_cold else 0
        self.tag = f"{game.label}-{index}"
        self.directory = self._arena.home_of(self.plan.user) / self.tag
        # Its time limit tells it from a rival of the same name, should its id never be printed.
        self._minutes = 25 + index
        self.stage, self.entered = "", {}
        self.reached = {stage: threading.Event() for stage in (*STAGES, "over")}
        self.calls, self.sightings = [], []
        self.wrong = []  # what it has seen that no fault excuses
        self.id = self.start_call = self.result = self.error = None
        self._holder = self._ledger_call = self._checksum = None
        self._unfinished = []  # commands that end with the job

    def equip(self):
        self._checksum = supplies.provide(self._arena, self.plan, self.tag)

    def tidy(self):
        supplies.take_back(self._arena, self.plan, self.tag)

    def run(self):
        try:
            self._enter("preparing")
            if self._get_image():
                self._enter("starting")
                if self._start():
                    self._live()
                self._enter("ending")
                self._end()
        except Exception as error:  # the round fails by it
            self.error = error
        finally:
            self._enter("over")

    @property
    def is_as_planned(self):
        result = self.result or {}
        return (result.get("state"), result.get("cause")) == (
            ("completed", "finished") if self.plan.style == "attached" else ("cancelled",) * 2
        )

    @property
    def harm(self):
        """What shows that something has happened to its job, if anything does."""
        if "resting" not in self.entered or not self.is_as_planned:
            return f"it ended as {self.result}"
        return "its ranks changed" if len({it.ranks for it in self.sightings}) != 1 else ""

    @property
    def synced(self):
        return ledger.announced(self._ledger_call.out) if self._ledger_call else []

    @property
    def writing_ranks(self):
        return range(self.plan.count)

    def span(self, stage):
        later = [at for at in self.entered.values() if at > self.entered.get(stage, math.inf)]
        return self.entered.get(stage, math.inf), min(later, default=math.inf)

    def call(self, text, feed=None, seconds=None, is_delicate=False):
        return self._spawn(text, is_delicate).finish(seconds or self._deadline, feed)

    def in_vms(self, script, job_id=None):
        return f"vclust run -j {job_id or self.id} -- sh -c {shlex.quote(script)}"

    def _work(self):
        """False once the job does not take commands."""
        raise NotImplementedError

    def _enter(self, stage):
        if stage not in self.entered:
            self.stage, self.entered[stage] = stage, time.monotonic()
        for passed in [*self.reached][: [*self.reached].index(stage) + 1]:
            self.reached[passed].set()

    def _spawn(self, text, is_delicate=False, is_cut_short=False):
        self.calls.append(call := Call(text, time.monotonic(), is_delicate, is_cut_short))
        return Running(self._arena, self.plan.user, self.tag, call)

    def _persist(self, text, **options):
        """A user tries again once what was in the way has passed."""
        for _ in range(_TRIES):
            call = self.call(text, **options)
            if call.status in (0, None) or not self._game.await_calm(self, call):
                break
        return call

    def _get_image(self):
        tag = self.tag
        command = {
            "pull": f"pull {supplies.REGISTRY}/{tag} {tag}-image",
            "build": f"build -q -c 1 -m 512M -t {tag}-image {tag}/context",
        }.get(self.plan.source)
        return not command or self._persist(f"vclust image {command}", is_delicate=True).status == 0

    @property
    def _request(self):
        plan = self.plan
        template = "host" if plan.guest == "host" else self.tag
        definition = f"host,{template}" if "," in plan.guest else f"{template}:{plan.count}"
        slowly = f"--boot-timeout {_COLD_BOOT_SECONDS}" if self._is_cold else ""
        return f"-J {plan.name} -t {self._minutes} {plan.options} {slowly} {definition}"

    def _start(self):
        if self.plan.style == "attached":
            command = "sh -c 'echo $VCLUST_JOB_ID; exec cat'"
            self._holder = holder = self._spawn(f"vclust alloc {self._request} -- {command}")
            self.start_call = holder.call
            with suppress(AssertionError):
                eventually(lambda: holder.out or holder.has_ended, self._queuing)
            self.id = holder.out or None
            return bool(self.id)
        if self.plan.style == "detached":
            return self._submit("alloc --detach")
        return self._submit(f"batch -o {self.tag}/out") and self._look(self._queuing)

    def _submit(self, verb):
        self.start_call = self.call(f"vclust {verb} {self._request}", seconds=self._queuing)
        self.id = self.start_call.out or None
        return bool(self.id)

    def _live(self):
        self._enter("running")
        if self.plan.stores:
            script = self.in_vms(ledger.writer(self.tag, self.plan.stores))
            self._unfinished.append(self._spawn(script, is_cut_short=True))
            self._ledger_call = self.calls[-1]
            self._await_records(self._unfinished[-1])
        if self._look() and self._check_image() and self._work():
            self._enter("resting")
            self._game.await_faults(self, self._deadline)
            self._game.await_company()
            self._look()

    def _await_records(self, writer):
        """So that each store has some before the job can end."""
        wanted = len(self.plan.stores) * self.plan.count
        with suppress(AssertionError):
            eventually(
                lambda: (
                    writer.has_ended
                    or len({it[:2] for it in ledger.announced(writer.out)}) == wanted
                ),
                60,
            )

    def _look(self, seconds=None):
        call = self._persist(self.in_vms(_PROBE), seconds=seconds)
        if call.status == 0:
            lines = [line.split() for line in call.out.splitlines()]
            ranks = frozenset(" ".join(words[: words.index("pid")]) for words in lines)
            vms = [it for it in census.of_job(self._arena, self.tag) if it.role == "QEMU"]
            cpus = max(vm.cpus for vm in vms) if vms else int(lines[0][-1], 16)
            ids = frozenset(number for vm in vms for number in vm.network_ids)
            self.sightings.append(Sighting(call, ranks, cpus, ids))
        return call.status == 0

    def _check_image(self):
        if not self._checksum:
            return True
        call = self._persist(self.in_vms("md5sum /payload || :"))
        if call.status == 0 and call.out.count(self._checksum) != self.plan.count:
            self.wrong.append(f"its {self.plan.source} gave an image with {call.out}{call.err}")
        return call.status == 0

    def _end(self):
        if self._holder and not self._game.has_left_stopped(self):
            self._holder.finish(self._deadline)
        elif self.id:
            self._persist(f"vclust cancel {self.id}")
            if self._holder:
                self._holder.finish(self._deadline)
        if not self.id and self._game.await_calm(self, self.start_call):
            self.id = self._search()
            if self.id:
                self._persist(f"vclust cancel {self.id}")
        self._await_result()
        for running in self._unfinished:
            running.finish(self._deadline)

    def _await_result(self, seconds=None):
        for _ in range(_TRIES) if self.id else ():
            call = self.call(f"vclust wait --json {self.id}", seconds=seconds)
            self.result = json.loads(call.out) if call.out else None
            if self.result or call.status is None or not self._game.await_calm(self, call):
                break

    def _search(self):
        """For a job that was submitted, though its client never said so."""
        for _ in range(15):
            for job in json.loads(self._persist("vclust ps --json").out or "[]"):
                if job["time_limit"] == 60 * self._minutes:
                    return job["id"]
            if not self._arena.may_have_queued(self._minutes):
                break
            time.sleep(2)
        return None
