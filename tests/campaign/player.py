"""One job as its user would run it, with a record of all that they saw."""

import json
import math
import shlex
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tests.support.user import eventually

from . import census
from .plan import STAGES

_TASK = "echo $JOB_ID; sleep 0.2"
# A rank that had been started again would show another agent, or another boot.
_PROBE = "echo $VCLUST_RANK $PPID $(cat /proc/sys/kernel/random/boot_id) $(taskset -p $$)"


@dataclass
class Call:
    text: str
    begun: float
    ended: float = math.inf
    status: int | None = None  # None if it passed its deadline
    out: str = ""
    err: str = ""


class Sighting(NamedTuple):
    call: Call
    ranks: frozenset[str]  # each one's identity
    cpus: int  # a mask
    network_ids: frozenset[int]


class Player(threading.Thread):
    """It asks `game`, the round, what is being done to its job."""

    def __init__(self, game, index):
        super().__init__(daemon=True)
        self._game, self._arena = game, game.arena
        self.plan = game.plan.jobs[index]
        self._deadline = game.plan.deadline
        self.tag = f"{game.label}-{index}"
        # Its time limit tells it from a rival of the same name, should its id never be printed.
        self._minutes = 10 + index
        self.stage, self.entered = "", {}
        self.reached = {stage: threading.Event() for stage in (*STAGES, "over")}
        self.calls, self.sightings, self.accepted = [], [], set()
        self.has_seen_success = False  # of all its tasks
        self.id = self.start_call = self.result = self.error = self._holder = None

    def run(self):
        try:
            self._enter("starting")
            if self._start():
                self._enter("running")
                if self._work():
                    self._enter("resting")
                    self._game.await_faults(self, self._deadline)
                    self._game.await_company()
                    self._look()
            self._enter("ending")
            self._end()
        except Exception as error:  # the round fails by it
            self.error = error
        finally:
            self._enter("over")

    def span(self, stage):
        later = [at for at in self.entered.values() if at > self.entered.get(stage, math.inf)]
        return self.entered.get(stage, math.inf), min(later, default=math.inf)

    def _enter(self, stage):
        self.stage, self.entered[stage] = stage, time.monotonic()
        for passed in [*self.reached][: [*self.reached].index(stage) + 1]:
            self.reached[passed].set()

    def _call(self, text, feed=None, seconds=None):
        return self._finish(*self._spawn(text), feed, seconds)

    def _spawn(self, text):
        """Output goes to files, which a process that is left behind cannot hold open for ever."""
        self.calls.append(call := Call(text, time.monotonic()))
        # Without a shell between, nsenter would stop itself when its child is stopped.
        argv = ["sh", "-c", f"{census.TAG}={self.tag} {text}; exit"]
        argv = self._arena.command(self.plan.user, argv, self._arena.desk)
        out, err = (tempfile.TemporaryFile() for _ in range(2))  # noqa: SIM115
        process = subprocess.Popen(
            argv, stdin=subprocess.PIPE, stdout=out, stderr=err, start_new_session=True
        )
        return call, process, out, err

    def _finish(self, call, process, out, err, feed=None, seconds=None):
        with process, out, err:
            try:
                process.communicate(feed and feed.encode(), seconds or self._deadline)
                call.status = process.returncode
            except subprocess.TimeoutExpired:
                process.kill()
            call.ended, call.out, call.err = time.monotonic(), _text(out), _text(err)
        return call

    def _persist(self, text, seconds=None):
        """A user tries again once what was in the way has passed."""
        for _ in range(4):
            call = self._call(text, seconds=seconds)
            if call.status in (0, None) or not self._game.await_calm(self, call):
                break
        return call

    def _start(self):
        plan = self.plan
        queuing = 2 * self._deadline  # a job may have to wait for the whole life of another
        what = f"-J {plan.name} -t {self._minutes} {plan.options} {plan.definition}"
        if plan.style == "attached":
            command = "sh -c 'echo $VCLUST_JOB_ID; exec cat'"
            self._holder = self._spawn(f"vclust alloc {what} -- {command}")
            self.start_call, process, out, _ = self._holder
            with suppress(AssertionError):
                eventually(lambda: _text(out) or process.poll() is not None, queuing)
            self.id = _text(out) or None
            return bool(self.id)
        verb = f"batch -o {self.tag}.out" if plan.style == "batch" else "alloc --detach"
        self.start_call = self._call(f"vclust {verb} {what}", seconds=queuing)
        self.id = self.start_call.out or None
        return bool(self.id) and (plan.style != "batch" or self._look(queuing))

    def _look(self, seconds=None):
        call = self._persist(f"vclust run -j {self.id} -- sh -c {shlex.quote(_PROBE)}", seconds)
        if call.status == 0:
            lines = [line.split() for line in call.out.splitlines()]
            ranks = frozenset(" ".join(words[: words.index("pid")]) for words in lines)
            vms = [it for it in census.of_job(self._arena, self.tag) if it.role == "QEMU"]
            cpus = max(vm.cpus for vm in vms) if vms else int(lines[0][-1], 16)
            ids = frozenset(number for vm in vms for number in vm.network_ids)
            self.sightings.append(Sighting(call, ranks, cpus, ids))
        return call.status == 0

    def _work(self):
        """False once the job does not take commands."""
        if not self._look():
            return False
        options = f"-j {self.id} --from - --log {self.tag}.jsonl -o {self.tag}.ran"
        call = self._call(f"vclust task submit {options}", f"{_TASK}\n" * self.plan.tasks)
        if call.out:
            first, _, last = call.out.partition("-")
            self.accepted = set(range(int(first), int(last or first) + 1))
            self.has_seen_success = self._persist(f"vclust task wait -j {self.id}").status == 0
        elif call.status == 137:  # the job may have its tasks, and would fail if it ended first
            self._persist(f"vclust task wait -j {self.id}")
        while not self._game.await_faults(self, 4):
            if not self._look():
                return False
        return True

    def _end(self):
        if self._holder and not self._game.has_left_stopped(self):
            self._finish(*self._holder)
        elif self.id:
            self._persist(f"vclust cancel {self.id}")
            if self._holder:
                self._finish(*self._holder)
        if not self.id and self._game.await_calm(self, self.start_call):
            self.id = self._search()
            if self.id:
                self._persist(f"vclust cancel {self.id}")
        for _ in range(4) if self.id else ():
            call = self._call(f"vclust wait --json {self.id}")
            self.result = json.loads(call.out) if call.out else None
            if self.result or call.status is None or not self._game.await_calm(self, call):
                break

    def _search(self):
        """For a job that was submitted, though its client never said so."""
        for _ in range(15):
            for job in json.loads(self._persist("vclust ps --json").out or "[]"):
                if job["time_limit"] == 60 * self._minutes:
                    return job["id"]
            if f"{self._minutes}:00" not in self._arena.queued_limits():
                break
            time.sleep(2)
        return None


def _text(file):
    return Path(f"/proc/self/fd/{file.fileno()}").read_text(errors="replace").strip()
