"""What a round is to do, drawn from a seed."""

import random
from typing import NamedTuple

from .arena import PLAYERS
from .faults import KINDS

# At rest a job has no command under way, and a process that is stopped then stays so.
STAGES = ("starting", "running", "resting", "ending")
_DELAYS = {"starting": 4, "running": 3, "ending": 0.6}


class JobPlan(NamedTuple):
    user: str
    style: str  # attached, detached or batch
    definition: str
    name: str
    options: str = ""
    tasks: int = 12


class FaultPlan(NamedTuple):
    kind: str
    job: int  # whose stage it waits for, and whose process it hits
    stage: str
    delay: float
    seconds: float  # that it lasts
    choice: int = 0  # of the victim, the member or the host


class Plan(NamedTuple):
    jobs: list[JobPlan]
    faults: list[FaultPlan]
    deadline: float = 150  # seconds, for any one command
    is_together: bool = False  # no job ends before all have come to rest


def draw(seed, arena, number, fault_count=6):
    """The kinds come from a shuffled deck, so that all are dealt before any is again.

    Every fifth round has a deck of its own, of the kinds after which nothing at all may be left.
    """
    deck = [name for name, kind in KINDS.items() if arena.name in kind.arenas]
    kinds, dealt = [], number - number // 5
    if number % 5 == 4:
        deck, dealt = [name for name in deck if not KINDS[name].strands], number // 5
    for index in range(dealt * fault_count, (dealt + 1) * fault_count):
        turn, place = divmod(index, len(deck))
        kinds.append(random.Random(f"{seed} {arena.name} {turn}").sample(deck, len(deck))[place])
    dice = random.Random(f"{seed} {arena.name} round {number}")
    jobs = [_job(dice, arena, index) for index in range(4)]
    faults = [_fault(dice, kind, len(jobs) - 1) for kind in kinds]  # none aims at the last job
    for fault in faults:
        if "QEMU" in fault.kind:
            jobs[fault.job] = jobs[fault.job]._replace(definition="tiny" + ":2" * arena.is_slurm)
    return Plan(jobs, faults)


def _job(dice, arena, index):
    definition = dice.choice(["host:2", "host:2", "host:2", "host,tiny", "tiny:2"])
    style = dice.choice(["attached", "detached", "batch"])
    if arena.is_slurm:
        options = "-N2 -w " + ",".join(dice.sample(arena.nodes, 2))
    else:  # jobs compete for core 0 and for names
        options = dice.choice(["--core-set 1", "--core-set 1", "--exclusive --core-set 0"])
        definition = definition.rpartition(",")[2].partition(":")[0]
    name = dice.choice([f"job{index}", f"job{index}", f"job{(index + 2) % 4}"])
    return JobPlan(PLAYERS[index % 2], style, definition, name, options)


def _fault(dice, kind, targets):
    # A helper runs only at the start and the end.
    stage = dice.choice([it for it in _DELAYS if it != "running" or "helper" not in kind])
    delay = round(dice.uniform(0, _DELAYS[stage]) * ("helper" not in kind), 2)
    # Some outlast a heartbeat's lease, a token and the patience of a call to etcd.
    seconds = round(dice.uniform(21, 25) if dice.random() < 0.2 else dice.uniform(0.5, 6), 1)
    if KINDS[kind].may_stay and stage == "running" and dice.random() < 0.5:
        stage, delay = "resting", 0
    return FaultPlan(kind, dice.randrange(targets), stage, delay, seconds, dice.randrange(1000))
