"""What a round is to do, drawn from a seed."""

import random
from typing import NamedTuple

from .arena import ARENAS, PLAYERS
from .faults import KINDS

# A job that is preparing gets its image. At rest it has no command under way but its ledger's,
# and a process that is stopped then stays so.
STAGES = ("preparing", "starting", "running", "resting", "ending")
_DELAYS = {"starting": 4, "running": 3, "ending": 0.6}
_GUESTS = ("host", "host", "host,tiny", "tiny", "tiny", "container", "container")
_WORKS = (
    "tasks",
    "tasks",
    "tasks",
    "checkpoints",
    "rewinds",
    "power cuts",
    "script",
    "long script",
)


class JobPlan(NamedTuple):
    user: str
    style: str  # attached, detached or batch
    guest: str  # host, tiny, container, debian, or a pair such as host,tiny
    name: str
    options: str = ""
    tasks: int = 12
    count: int = 1  # of its ranks
    work: str = "tasks"
    stores: tuple[str, ...] = ()  # where its VMs keep a ledger: mount, drive
    source: str = ""  # of a container's image, unless that is there already: pull or build

    @property
    def has_script(self):
        return "script" in self.work

    @property
    def has_disk(self):
        return self.guest in ("container", "debian")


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


def draw(seed, name, number, fault_count=6):
    """A round in the arena `name`. The kinds come from a shuffled deck, so all are dealt in turn.

    Every fifth round has a deck of its own, of the kinds after which nothing at all may be left.
    """
    deck = [kind for kind, it in KINDS.items() if name in it.arenas]
    deck += 2 * [kind for kind in deck if not _is_for_pull(kind)]  # or most jobs would pull
    kinds, dealt = [], number - number // 5
    if number % 5 == 4:
        deck, dealt = [kind for kind in deck if not KINDS[kind].strands], number // 5
    for index in range(dealt * fault_count, (dealt + 1) * fault_count):
        turn, place = divmod(index, len(deck))
        kinds.append(random.Random(f"{seed} {name} {turn}").sample(deck, len(deck))[place])
    dice, layout = random.Random(f"{seed} {name} round {number}"), ARENAS[name]
    targets = [dice.randrange(3) for _ in kinds]  # none aims at the last job
    aimed = [[kind for kind, job in zip(kinds, targets, strict=True) if job == n] for n in range(4)]
    jobs = [_fitting_job(dice, layout, index, aimed[index]) for index in range(4)]
    pairs = zip(kinds, targets, strict=True)
    return Plan(jobs, [_fault(dice, kind, target, jobs[target]) for kind, target in pairs])


def _is_for_pull(kind):
    return "skopeo" in kind or "registry" in kind


def _fitting_job(dice, layout, index, kinds):
    """One that has a victim for each of those faults."""
    while True:
        job = _job(dice, layout, index)
        if all(_has_victim(job, kind) for kind in kinds):
            return job


def _has_victim(job, kind):
    if "QEMU" in kind:
        return job.guest != "host"
    if "virtiofsd" in kind:
        return "mount" in job.stores
    if _is_for_pull(kind):
        return job.source == "pull"
    return job.work == "long script" or "requeue" not in kind


def _job(dice, layout, index):
    user = PLAYERS[index % 2]
    guest = dice.choice([*_GUESTS, *(["debian"] * 14 if layout.has_debian and index == 0 else [])])
    if layout.scheduler == "local":  # jobs compete for core 0 and for names
        options = dice.choice(["--core-set 1", "--core-set 1", "--exclusive --core-set 0"])
        guest = guest.rpartition(",")[2]
    elif layout.scheduler == "slurm" and not layout.profile:
        options = "-N2 -w " + ",".join(dice.sample(layout.nodes, 2))
    else:  # Grid Engine's parallel environment spreads them
        options = "-N2" if layout.scheduler == "slurm" else ""
    styles = ["detached", "batch", *([] if layout.scheduler == "grid" else ["attached"])]
    name = dice.choice([f"job{index}", f"job{index}", f"job{(index + 2) % 4}"])
    job = JobPlan(user, dice.choice(styles), guest, name, options)
    job = job._replace(count=1 if layout.scheduler == "local" else 2)
    return job if "host" in guest else _with_work(dice, layout, job)


def _with_work(dice, layout, job):
    work = dice.choice([it for it in _WORKS if it != "power cuts" or job.guest != "debian"])
    is_saved = work in ("checkpoints", "rewinds", "long script")
    # A drive is no part of a saved VM, and 9p cannot be saved in use.
    stores = ["mount"] if layout.has_virtiofs or not is_saved else []
    stores += ["drive"] if not is_saved and job.guest == "debian" else []
    return job._replace(
        style="batch" if "script" in work else job.style,
        work=work,
        stores=tuple(it for it in stores if dice.random() < 0.6 and work != "power cuts"),
        source=dice.choice(["", "pull", "build"]) if job.guest == "container" else "",
    )


def _fault(dice, kind, target, job):
    # A helper runs only at the start and the end.
    stage = dice.choice([it for it in _DELAYS if it != "running" or "helper" not in kind])
    if job.work != "tasks" and "helper" not in kind and dice.random() < 0.5:
        stage = "running"  # for which such a job is there
    delay = 0 if "helper" in kind else round(dice.uniform(0, _DELAYS[stage]), 2)
    if stage == "running" and job.has_script:
        delay *= 3
    # Some outlast a heartbeat's lease, a token and the patience of a call to etcd.
    seconds = round(dice.uniform(21, 25) if dice.random() < 0.2 else dice.uniform(0.5, 6), 1)
    may_stay = KINDS[kind].may_stay and not job.has_script
    if _is_for_pull(kind):
        stage, delay = "preparing", 0
    elif job.source and dice.random() < 0.4:
        stage, delay = "preparing", round(dice.uniform(0, 6 if job.source == "build" else 2), 2)
    elif may_stay and stage == "running" and dice.random() < 0.5:
        stage, delay = "resting", 0
    return FaultPlan(kind, target, stage, delay, seconds, dice.randrange(1000))
