"""Running one command in some VMs, with its output in memory."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypedDict

from ..client.run.execution import Execution, with_caller
from ..guest.command import SKIPPED
from ..guest.wire import Kind, Payload
from ..jobs.record import Job
from ..model.definition import vm_name
from ..model.errors import VclustError
from ..model.tasks.task import argv_of, command_of
from .arguments import CommandLike, PathLike, keywords, words_of
from .results import RunResult

_MAX_OUTPUT = 1 << 30


class Surroundings(TypedDict, total=False):
    env: Mapping[str, str] | None
    cwd: PathLike | None
    user: str | None


class RunOptions(Surroundings, total=False):
    input: bytes | str | None
    timeout: float | None


def run_in(
    job: Job, ranks: Sequence[int], command: CommandLike, options: RunOptions, is_for_all: bool
) -> dict[str, RunResult]:
    """If it `is_for_all`, VMs that are off or paused on purpose get no result."""
    spec = with_caller(command_of(argv_of(words_of(command)), keywords(options, RunOptions)))
    said, size = {rank: {Kind.STDOUT: bytearray(), Kind.STDERR: bytearray()} for rank in ranks}, 0

    def keep(rank: int, kind: Kind, data: Payload) -> None:
        nonlocal size
        if (size := size + len(data)) > _MAX_OUTPUT:
            raise VclustError("the output is past the limit of 1 GiB.", "Send it to a file.")
        said[rank][kind] += data

    with _readable(options.get("input")) as stdin:
        execution = Execution(job, ranks, spec, stdin, keep)
        execution.is_for_all = is_for_all
        results = execution.wait()
    return {
        vm_name(rank): RunResult(
            vm=vm_name(rank),
            stdout=bytes(said[rank][Kind.STDOUT]),
            stderr=bytes(said[rank][Kind.STDERR]),
            **result._asdict(),
        )
        for rank, result in results.items()
        if result.outcome != SKIPPED
    }


@contextmanager
def _readable(data: bytes | str | None) -> Iterator[int | None]:
    if data is None:
        yield None
        return
    with open(os.memfd_create("input"), "w+b") as file:
        file.write(data.encode() if isinstance(data, str) else data)
        file.seek(0)
        yield file.fileno()
