"""Checks what a user asks of tasks on this host, before the queue hears of it."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from ...config.settings import Settings
from ...jobs.record import Job
from ...model.errors import UsageError
from ...model.shell import line_fault
from ...model.tasks.array import Array
from ...model.tasks.task import MAX_TASKS, Options, Words, check_text, check_words, expand
from ...model.text import quoted
from ...system.files import digest
from ..run.execution import with_caller
from .lists import MAX_LIST_SIZE


def completed(
    options: Options,
    commands: Sequence[Words],
    array: Array | None,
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
    if array:
        options = _for_array(options, commands[0], array)
    stdin, stdout, stderr = (
        None if pattern is None else _absolute(pattern, job, bool(array))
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


def _for_array(options: Options, words: Words, array: Array) -> Options:
    if len(array.indexes) * len(json.dumps(words)) > MAX_LIST_SIZE:  # the log has it for each task
        raise UsageError(
            f"{len(array.indexes):,} times that command is past the limit of "
            f"{MAX_LIST_SIZE >> 20} MiB.",
            "Put the command in a script.",
        )
    if not array.at_once:
        return options
    # It is the same when the array is resumed, so that tasks which still run count too.
    key = digest(words, options.name, options.command.cwd, options.command.env)
    return options._replace(at_once=array.at_once, array=key)


def _absolute(pattern: str, job: Job, is_array: bool) -> str:
    """A file pattern as an absolute one, with %j expanded and a stray % kept as text."""
    if not pattern:
        raise UsageError("a file's name is empty.")
    values = {"%j": job.id, "%t": "%t", "%x": "%x", "%a": "%a" if is_array else "%%a"}
    pattern = re.sub("%[jtxa%]?", lambda found: values.get(found[0], "%%"), pattern)
    here = "/" if os.path.isabs(pattern) else os.getcwd().replace("%", "%%")
    return str(Path(here, pattern))


def _fixed(pattern: str | None, name: str | None) -> str | None:
    """The path, if it is the same for every task."""
    paths = {expand(pattern, it, name or str(it), it) for it in (1, 2)} if pattern else ()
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
