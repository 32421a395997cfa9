"""Recognises `run [-j ID] [-w VMS]... -- COMMAND...`, which scripts call in loops.

Loading click would take a third of its time. Every other form of `run` goes through click.
"""

import sys
from typing import NamedTuple


class PlainRun(NamedTuple):
    job_id: str | None
    targets: tuple[str, ...]
    argv: list[str]


def recognise(arguments: list[str]) -> PlainRun | None:
    if arguments[:1] != ["run"] or "--" not in arguments[:-1]:
        return None
    end = arguments.index("--")
    names, values = arguments[1:end:2], arguments[2:end:2]
    if len(names) != len(values) or {*names} - {"-j", "-w"}:
        return None
    given = [*zip(names, values, strict=True)]
    targets = tuple(value for name, value in given if name == "-w")
    return PlainRun(dict(given).get("-j"), targets, arguments[end + 1 :])


def _load_msgspec_alone() -> None:
    """It needs no typing_extensions, but loads one that it finds, in an eighth of `run`'s time."""
    if (name := "typing_extensions") not in sys.modules:
        sys.modules[name] = None  # type: ignore[assignment]
        try:
            import msgspec  # noqa: F401
        finally:
            del sys.modules[name]


def carry_out(plain: PlainRun) -> int:
    _load_msgspec_alone()
    from ..client.run.execution import with_caller
    from ..guest.command import Command
    from .running import run_in_job

    command = with_caller(Command(plain.argv, {}))
    return run_in_job(plain.job_id, None, plain.targets, command, folded=False)
