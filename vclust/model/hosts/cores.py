"""Which cores of a host a job gets."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from ..errors import Cause, UsageError

SHARED, EXCLUSIVE, WAITING = "shared", "exclusive", "waiting"


class Core(NamedTuple):
    cpus: tuple[int, ...]  # its hardware threads that may be used; there may be none
    node: int  # its memory node


class Demand(NamedTuple):
    vm_count: int
    each: int | tuple[int, ...]  # the cores of every VM, or of each in turn
    core_set: tuple[int, ...] | None = None
    exclusive: bool = False
    may_wait: bool = False
    # Whether to give each VM its own cores, when there are enough, without being asked to.
    spread: bool = False

    @property
    def considers(self) -> tuple[str, ...]:
        """The kinds of other jobs' claims that can stand in its way. The rest are only load."""
        return (SHARED, EXCLUSIVE, WAITING) if self.exclusive else (EXCLUSIVE,)

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.each,) * self.vm_count if isinstance(self.each, int) else self.each

    @property
    def must_pin(self) -> bool:
        return self.exclusive or self.core_set is not None


class Claim(NamedTuple):
    """The cores that a job holds, or while it waits, those that would do."""

    job: str
    kind: str
    cores: tuple[int, ...]
    pinned: bool = False  # then they go to the ranks in this order


class CoresTaken(UsageError):
    """Other jobs hold the cores, and this one may not wait."""

    own_cause = Cause.CORES_TAKEN


def candidates(machine: Sequence[Core], demand: Demand) -> list[int]:
    """The cores that would do. Raise UsageError if even the idle machine has too few."""
    usable = [index for index, core in enumerate(machine) if core.cpus]
    for index in demand.core_set or ():
        if index >= len(machine):
            last = len(machine) - 1
            raise UsageError(f"--core-set names core {index}; this machine has 0-{last}.")
        if not machine[index].cpus:
            raise UsageError(f"--core-set names core {index}, which this process may not use.")
    wanted = usable if demand.core_set is None else sorted(set(demand.core_set))
    if demand.must_pin and (needed := sum(demand.sizes)) > len(wanted):
        owner, option = ("--core-set", "it") if demand.core_set else ("this machine", "--exclusive")
        message = f"the cluster needs {needed} cores, and {owner} has {len(wanted)}."
        raise UsageError(message, f"Leave {option} out, and VMs share.")
    return wanted


def _contest(
    job: str, wanted: Sequence[int], demand: Demand, others: Sequence[Claim]
) -> tuple[list[int], list[Claim]]:
    """The wanted cores that are free, and the claims on the rest."""
    obstacles = [
        claim
        for claim in others
        if claim.kind in demand.considers
        and (claim.kind != WAITING or int(claim.job) < int(job))
        and not set(claim.cores).isdisjoint(wanted)
    ]
    taken = {core for claim in obstacles for core in claim.cores}
    return [core for core in wanted if core not in taken], obstacles


def has_turn(waiting: Claim, demand: Demand, others: Sequence[Claim]) -> bool:
    """Whether `choose` would now give a waiting job its cores."""
    free, _ = _contest(waiting.job, waiting.cores, demand, others)
    return len(free) >= (sum(demand.sizes) if demand.must_pin else 1)


def choose(
    job: str,
    machine: Sequence[Core],
    demand: Demand,
    others: Sequence[Claim],
    neighbours: Sequence[Claim] = (),
) -> Claim:
    """Choose a job's cores. Exclusive jobs share none, and are served in the order of their ids.

    If the cores are taken, the claim is WAITING, or CoresTaken is raised. `neighbours` only steer
    it towards idle cores, so they may be out of date.
    """
    wanted, needed = candidates(machine, demand), sum(demand.sizes)
    free, obstacles = _contest(job, wanted, demand, others)
    kind = EXCLUSIVE if demand.exclusive else SHARED
    if len(free) >= needed and (demand.must_pin or demand.spread):
        load = Counter(core for it in {*others, *neighbours} if it.pinned for core in it.cores)
        free.sort(key=load.__getitem__)
        return Claim(job, kind, _gather(machine, free, load, demand), pinned=True)
    if free and not demand.must_pin:
        return Claim(job, kind, tuple(free))
    if demand.may_wait:
        return Claim(job, WAITING, tuple(wanted))
    holders = ", ".join(sorted((claim.job for claim in obstacles), key=int)[:10])
    raise CoresTaken(
        f"{len(free)} of the {needed if demand.must_pin else 1} cores needed are free, because of "
        f"job {holders} (see `vclust ps --all`).",
        "Use `vclust batch`, which waits its turn.",
    )


def _gather(
    machine: Sequence[Core], free: list[int], load: Counter[int], demand: Demand
) -> tuple[int, ...]:
    """Pick for each VM the least loaded cores, on one memory node if that costs no more load."""
    chosen: list[int] = []
    for size in demand.sizes:
        nodes = dict.fromkeys(machine[core].node for core in free)
        options = [[core for core in free if machine[core].node == node] for node in nodes]
        options = [cores[:size] for cores in (*options, free) if len(cores) >= size]
        best = min(options, key=lambda cores: sum(load[core] for core in cores))
        chosen += best
        free = [core for core in free if core not in best]
    return tuple(chosen)


def cpus_of(machine: Sequence[Core], cores: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(cpu for core in cores for cpu in machine[core].cpus))


def shares(machine: Sequence[Core], claim: Claim, demand: Demand) -> list[tuple[int, ...]]:
    """The CPU numbers of each rank; just one entry if they all have the same."""
    if claim.kind == WAITING:
        return [()]
    bounds = pairwise(accumulate(demand.sizes if claim.pinned else [len(claim.cores)], initial=0))
    return [cpus_of(machine, claim.cores[start:end]) for start, end in bounds]
