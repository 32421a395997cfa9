"""When each service of a stack may start, when the stack is ready, and when it has failed."""

from enum import StrEnum, auto
from typing import NamedTuple

from .project import Dependency, Project
from .volumes import ranks_of

_MOST_FAILURES = 2  # of a service that is restarted, once nothing that it may need is still coming


class Phase(StrEnum):
    """How far a service has come in one VM."""

    WAITING = auto()  # for its VM, or for what it depends on
    STARTING = auto()
    CHECKING = auto()  # it runs, and has not passed its healthcheck yet
    UP = auto()  # it has passed, or it has none and has stayed up
    UNHEALTHY = auto()
    RESTARTING = auto()
    COMPLETED = auto()
    FAILED = auto()
    STOPPED = auto()  # by its user

    @property
    def is_over(self) -> bool:
        return self in (Phase.COMPLETED, Phase.FAILED, Phase.STOPPED)


class Failure(NamedTuple):
    rank: int  # whose log shows why
    consequence: str = ""


class Startup:
    """The state machine of a stack's start. After it is ready, nothing fails it any more."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self.services = dict(ranks_of(project))
        self.phases = dict.fromkeys(self.services, Phase.WAITING)
        self._ranks: dict[str, list[int]] = {}
        for rank, service in self.services.items():
            self._ranks.setdefault(service.name, []).append(rank)
        self._released = {it.name for it in project.services if not it.depends_on}
        self._has_run: set[int] = set()
        self._excused: set[int] = set()  # they have failed, and the stack can do without them
        self._failures: dict[int, int] = {}
        self.is_ready = False
        self.failure: Failure | None = None

    @property
    def awaited(self) -> list[int]:
        """The ranks that keep the stack from being ready."""
        settled = Phase.UP, Phase.COMPLETED, Phase.STOPPED
        return [r for r, it in self.phases.items() if it not in settled and r not in self._excused]

    def excuse(self, ranks: list[int]) -> None:
        """The stack is ready without those, whose VMs were off at its checkpoint."""
        self._excused.update(ranks)

    def change(
        self,
        rank: int,
        phase: Phase,
        status: int = 0,
        is_earlier: bool = False,
        is_lasting: bool = True,
    ) -> list[int]:
        """Return the ranks that may start now. What `is_earlier` was so before a checkpoint.

        A failure that is followed by a restart counts only if it `is_lasting`.
        """
        self.phases[rank] = phase
        if phase in (Phase.CHECKING, Phase.UP, Phase.UNHEALTHY, Phase.RESTARTING) or phase.is_over:
            self._has_run.add(rank)
        if phase is Phase.RESTARTING:
            self._failures.setdefault(rank, 0)
            self._failures[rank] += (is_lasting or not status) and not self._is_any_coming()
        if self.is_ready or self.failure:
            return []
        is_bad = phase in (Phase.FAILED, Phase.UNHEALTHY)
        is_stuck = phase is Phase.RESTARTING and self._failures[rank] >= _MOST_FAILURES
        if is_bad or is_stuck or (is_earlier and phase is not Phase.WAITING):
            if is_earlier or (not status and is_stuck) or self._can_do_without(rank):
                self._excused.add(rank)
            else:
                self.failure = Failure(rank)
        starting = [] if self.failure else self._release(is_earlier)
        self.is_ready = not self.failure and not self.awaited
        return starting

    def stop_order(self) -> list[list[int]]:
        """Groups of ranks: each service stops before those that it depends on."""
        left, groups = list(self._project.services), []
        while left:
            needed = {need.service for it in left for need in it.depends_on}
            groups.append([r for it in left if it.name not in needed for r in self._ranks[it.name]])
            left = [it for it in left if it.name in needed] if groups[-1] else []
        return groups

    def _is_any_coming(self) -> bool:
        coming = Phase.STARTING, Phase.CHECKING
        return any(
            rank not in self._failures
            and (phase in coming or (phase is Phase.WAITING and self._is_released(rank)))
            for rank, phase in self.phases.items()
        )

    def _is_released(self, rank: int) -> bool:
        return self.services[rank].name in self._released

    def _can_do_without(self, rank: int) -> bool:
        name = self.services[rank].name
        needs = [it for s in self._project.services for it in s.depends_on if it.service == name]
        is_last_word = name == self._project.exit_code_from and self.phases[rank].is_over
        return is_last_word or (bool(needs) and not any(it.is_required for it in needs))

    def _release(self, is_earlier: bool) -> list[int]:
        starting = []
        for service in self._project.services:
            if service.name in self._released:
                continue
            unmet = [
                (need, rank)
                for need in service.depends_on
                for rank in self._ranks[need.service]
                if not self._is_met(need, rank)
            ]
            has_begun = any(
                self.phases[it] is not Phase.WAITING for it in self._ranks[service.name]
            )
            if not unmet or has_begun:
                self._released.add(service.name)
                starting += self._ranks[service.name]
            for need, rank in unmet if not (has_begun or is_earlier) else ():
                if self.phases[rank].is_over or self._is_stuck(rank):
                    wanted = need.condition.removeprefix("service_").replace("_", " ")
                    self.failure = Failure(rank, f"{service.name} needs it {wanted}")
        return [] if self.failure else starting

    def _is_stuck(self, rank: int) -> bool:
        return self._failures.get(rank, 0) >= _MOST_FAILURES

    def _is_met(self, need: Dependency, rank: int) -> bool:
        phase = self.phases[rank]
        if need.condition == "service_started":
            return rank in self._has_run
        wanted = Phase.UP if need.condition == "service_healthy" else Phase.COMPLETED
        is_past_hope = phase.is_over or phase is Phase.UNHEALTHY or self._is_stuck(rank)
        return phase is wanted or (is_past_hope and not need.is_required)
