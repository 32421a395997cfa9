"""Checks what a user asks of tasks on this host, before the queue hears of it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from ...config.settings import Settings
from ...jobs.record import Job
from ...model.errors import UsageError
from ...model.shell import line_fault
from ...model.task import MAX_TASKS, Options, Words, check_text, check_words, expand
from ...model.text import quoted
from ..run.execution import with_caller


def completed(
    options: Options,
    commands: Sequence[Words],
    job: Job,
    settings: Settings,
    is_mpi: bool,
    spared: Sequence[str],
) -> Options:
    """The options, checked and with absolute paths. No output may be one of `spared`."""
    if len(commands) > MAX_TASKS:
        raise UsageError(f"{len(commands):,} tasks are past the limit of {MAX_TASKS:,}.")
    for words in commands:
        check_words(words)
        if isinstance(words, str) and (fault := line_fault(words)):
            raise UsageError(f"{quoted(words)} {fault}.")
    options.check()
    stdin, stdout, stderr = (
        None if pattern is None else _absolute(pattern, job)
        for pattern in (options.stdin, options.stdout, options.stderr)
    )
    source = _fixed(stdin, options.name)
    if source and not (os.path.isfile(source) or source == os.devnull):
        raise UsageError(f"a task's stdin must be a plain file, and {source} is none.")
    for path in filter(None, (_fixed(it, options.name) for it in (stdout, stderr))):
        _check_output(path, [*spared, *filter(None, [source])])
    if stdin and stdin in (stdout, stderr) and stdin != os.devnull:
        raise UsageError(f"{stdin} cannot be both the input and the output of a task.")
    return options._replace(
        command=with_caller(options.command),
        mpirun=settings.mpirun if is_mpi else (),
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
    )


def log_path(path: str) -> str:
    check_text(path)
    if not path:
        raise UsageError("the task log's name is empty.")
    return os.path.realpath(os.path.expanduser(path))


def _absolute(pattern: str, job: Job) -> str:
    """A file pattern as an absolute one, with %j expanded and a stray % kept as text."""
    if not pattern:
        raise UsageError("a file's name is empty.")
    values = {"%j": job.id, "%t": "%t", "%x": "%x"}
    pattern = re.sub("%[jtx%]?", lambda found: values.get(found[0], "%%"), pattern)
    here = "/" if os.path.isabs(pattern) else os.getcwd().replace("%", "%%")
    return str(Path(here, pattern))


def _fixed(pattern: str | None, name: str | None) -> str | None:
    """The path, if it is the same for every task."""
    paths = {expand(pattern, number, name or str(number)) for number in (1, 2)} if pattern else ()
    return min(paths) if len(paths) == 1 else None


def _check_output(path: str, spared: Sequence[str]) -> None:
    if path == os.devnull:
        return
    if path.startswith(("/dev/std", "/dev/fd/", "/proc/self/")) or (
        os.path.exists(path) and not os.path.isfile(path)
    ):
        raise UsageError(f"a task's output goes to a plain file, and {path} is none.")
    if os.path.realpath(path) in map(os.path.realpath, spared):
        raise UsageError(f"a task's output would overwrite {path}.", "Choose another file.")
