"""The kinds of work that a job does while faults are aimed at it."""

import re
import time
from contextlib import suppress

from tests.support.user import eventually

from . import ledger
from .player import Player

_TASK = "echo $JOB_ID; sleep 0.2"
STEPS = 30
# The sum is in its memory, so a restore that is not whole gives a wrong one.
_SCRIPT = """
{beside}
i=0 sum=0
while [ $i -lt {steps} ]; do i=$((i + 1)) sum=$((sum + i)); echo "step $i $sum"; sleep 0.4; done
"""


class Sweep(Player):
    """It submits tasks, and waits for them."""

    accepted = frozenset()
    has_seen_success = False  # of all its tasks

    def _work(self):
        options = f"-j {self.id} --from - --log {self.tag}/tasks.jsonl -o {self.tag}/ran"
        call = self.call(f"vclust task submit {options}", f"{_TASK}\n" * self.plan.tasks)
        wait = f"vclust task wait --json -j {self.id}"
        if call.out:
            first, _, last = call.out.partition("-")
            self.accepted = set(range(int(first), int(last or first) + 1))
            self.has_seen_success = self._persist(wait).status == 0
        elif call.status == 137:  # the job may have its tasks, and would fail if it ended first
            self._persist(wait)
        while not self._game.await_faults(self, 4):
            if not self._look():
                return False
        return True


class _Repeater(Player):
    """It takes turns for as long as faults are due, so that most of them hit one."""

    def _work(self):
        turn = 0
        while turn < 2 or not self._game.await_faults(self, 0.5):
            if not self._take_turn(turn := turn + 1):
                return False
        return True

    def _mark(self, turn):
        return self._persist(self.in_vms(f"echo {turn} >/turn")).status == 0


class Saver(_Repeater):
    """Each checkpoint replaces the one before."""

    saved_turn = 0  # of the last one that was reported saved

    def _take_turn(self, turn):
        if not self._mark(turn):
            return False
        call = self._persist(f"vclust ckpt -j {self.id} --continue {self.tag}/ck", is_delicate=True)
        if call.status == 0 or "vclust: saved " in call.err:
            self.saved_turn = turn
        return call.status == 0


class Rewinder(_Repeater):
    """It takes one snapshot, and goes back to it again and again."""

    def _take_turn(self, turn):
        if not self._mark(turn):
            return False
        if turn == 1:
            return self._take()
        if self._persist(f"vclust rewind -j {self.id} first", is_delicate=True).status != 0:
            return False
        call = self._persist(self.in_vms("cat /turn"))
        if call.status == 0 and re.findall(r"\d+$", call.out, re.M) != ["1"] * self.plan.count:
            self.wrong.append(f"after a rewind to turn 1, its VMs have {call.out!r}")
        return call.status == 0

    def _take(self):
        """A client that is killed may leave its snapshot taken."""
        job = f"-j {self.id}"
        script = f"vclust snapshot list {job} | grep -q first || vclust snapshot take {job} first"
        return self._persist(script, is_delicate=True).status == 0


class PowerCutter(_Repeater):
    """It cuts its VMs' power while they write to a blank disk, and then reads what they kept."""

    kept = 0  # records that it has found again

    @property
    def harm(self):
        return "" if self.is_as_planned and self.kept else f"it ended as {self.result}"

    @property
    def _request(self):
        return f"--disk 64M:/data {super()._request}"

    def _take_turn(self, turn):
        name, vms = f"{self.tag}-{turn}", f"-j {self.id} 'vm[0-{self.plan.count - 1}]'"
        writing = self._spawn(self.in_vms(ledger.writer(name, ["disk"])), is_cut_short=True)
        with suppress(AssertionError):
            eventually(lambda: writing.has_ended or re.search(" 2$", writing.out, re.M), 60)
        is_off = self._persist(f"vclust vm kill {vms}", is_delicate=True).status == 0
        if not is_off:
            self._unfinished.append(writing)
            return False
        synced = ledger.announced(writing.finish(self._deadline).out)
        if self._persist(f"vclust vm start {vms}", is_delicate=True).status != 0:
            return False
        found = self._persist(self.in_vms(f"cat /data/ledger-{name}; echo end"))
        lost = [it for it in synced if ledger.record(name, *it[1:]) not in found.out]
        if found.status == 0 and lost:
            self.wrong.append(f"its disk lacks {len(lost)} records that were synced")
        self.kept += len(synced) - len(lost)
        return found.status == 0


class Script(Player):
    """A batch job whose script counts, and ends by itself."""

    _options = ""

    @property
    def is_as_planned(self):
        return bool(self.result) and self.result["state"] == "completed"

    @property
    def harm(self):
        if not self.is_as_planned:
            return f"it ended as {self.result}"
        return (
            "it has repeated its work"
            if len(re.findall("^step ", self.output, re.M)) > STEPS
            else ""
        )

    @property
    def writing_ranks(self):
        return [0]

    @property
    def output(self):
        return path.read_text() if (path := self.directory / "out").exists() else ""

    @property
    def synced(self):
        return ledger.announced(self.output)

    @property
    def missing_steps(self):
        wanted = {n: f"step {n} {n * (n + 1) // 2}\n" for n in range(1, STEPS + 1)}
        return [n for n, line in wanted.items() if line not in self.output]

    def equip(self):
        super().equip()
        beside = f"({ledger.writer(self.tag, self.plan.stores)}) &" if self.plan.stores else ""
        text = _SCRIPT.format(beside=beside, steps=STEPS) + ("kill $! || :\n" if beside else "")
        self._arena.sh(f"cat >{self.tag}/work.sh", feed=text, user=self.plan.user)

    def _start(self):
        options = self._options.format(tag=self.tag)
        return self._submit(f"batch -o {self.tag}/out -b {self.tag}/work.sh {options}")

    def _live(self):
        waiting = self._spawn(f"vclust wait --json {self.id}")
        deadline = time.monotonic() + self._queuing
        while not waiting.has_ended and time.monotonic() < deadline:
            if "step 1 " in (output := self.output):
                self._enter("running")
            if f"step {STEPS - 1} " in output:
                self._enter("ending")
            time.sleep(0.1)
        waiting.finish(1)

    def _end(self):
        if not self.id and self._game.await_calm(self, self.start_call):
            self.id = self._search()
        self._await_result(self._queuing)


class LongScript(Script):
    """It saves itself every few seconds, and Slurm may requeue it."""

    _options = "--ckpt {tag}/ck --ckpt-every 0:03"

    @property
    def has_reported_a_save(self):
        state = self.directory.parent / ".local/state/vclust"
        sign = rf"saved .* to \S+/{self.tag}/ck in "
        return any(re.search(sign, it.read_text()) for it in state.rglob("vclust.log"))


PLAYERS_BY_WORK = {
    "tasks": Sweep,
    "checkpoints": Saver,
    "rewinds": Rewinder,
    "power cuts": PowerCutter,
    "script": Script,
    "long script": LongScript,
}
