"""How a build is run, apart from what it makes, and how it fails."""

from collections.abc import Callable
from typing import NamedTuple

from ...model.definition import BUILT_IN
from ...model.errors import UsageError, VclustError
from ...model.request import MAX_CPUS

DEFAULT_CPUS = 4  # or as many as there are; under emulation, one
DEFAULT_MEMORY = 2048  # MiB, or less on a host that has not twice that free


class Options(NamedTuple):
    cpus: int | None = None
    memory: int | None = None  # MiB
    log: Callable[[str], None] | None = None  # takes each step's heading, and each line of output

    def check(self) -> None:
        if self.cpus is not None and not (type(self.cpus) is int and 1 <= self.cpus <= MAX_CPUS):
            raise UsageError(f"a VM can have 1 to {MAX_CPUS} CPUs, not {self.cpus!r}.")
        if self.memory is not None and self.memory < (least := BUILT_IN["tiny"].least_memory):
            raise UsageError(f"a build's VM needs at least {least} MiB, not {self.memory}.")


class StepFailed(VclustError):
    """A step of the user's has failed, and not vclust."""

    status = 1
