"""What a task is asked to do, and how it and its files are named."""

import re
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import Any, NamedTuple

from ...guest.command import UNATTENDED_SIZE, Command
from ..errors import UsageError
from ..shell import ANY_SHELL
from ..text import quoted
from ..units import MAX_SECONDS

MAX_TASKS = 1_000_000  # in one job
MAX_ID = 10**9
MAX_WORD = (128 << 10) - 1  # the kernel's limit on one argument
MAX_PRIORITY = 10**6
MAX_RETRIES = 1000
_MAX_NAME = 128
_PLAIN_LINE = re.compile(r"[\w.+-]*/[\w./+-]*( +[\w./+,:=@%-]+)*", re.ASCII)

# An argument list, or a line of shell.
Words = str | list[str]


class TaskState(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


UNFINISHED = (TaskState.PENDING, TaskState.RUNNING)


class Options(NamedTuple):
    """All of a task but its words. The tasks of one submission share it.

    The three files are patterns for absolute paths on the host.
    """

    command: Command  # with no argv; its cores are the task's slots
    name: str | None = None
    priority: int = 0
    ranks: tuple[int, ...] = ()  # those that it may use; none means any
    retries: int = 0
    mpirun: tuple[str, ...] = ()  # an MPI task has one
    stdin: str | None = None
    stdout: str | None = None
    stderr: str | None = None
    appends: bool = False  # to output files without %t or %a, which several tasks then share
    place: str | None = None  # the caller's directory, from that of the log
    at_once: int | None = None  # the most tasks of its array that may run at a time
    array: str = ""  # with `at_once`: the same for the tasks that count against it

    def to_json(self) -> dict[str, Any]:
        fields = self._asdict() | self.command._asdict()
        del fields["command"], fields["argv"]
        return fields

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "Options":
        own = {name: value[name] for name in cls._fields[1:] if name in value}
        own |= {name: tuple(own.get(name, ())) for name in ("ranks", "mpirun")}
        return cls(Command.from_json(value | {"argv": []}), **own)

    def check(self) -> None:
        """Raise UsageError if an option is wrong, whatever its type."""
        command = self.command
        check_number("cores", command.cores, 1, MAX_TASKS)
        check_number("priority", self.priority, -MAX_PRIORITY, MAX_PRIORITY)
        check_number("retries", self.retries, 0, MAX_RETRIES)
        check_number("at_once", 1 if self.at_once is None else self.at_once, 1, MAX_TASKS)
        check_text(self.array)
        for rank in self.ranks:
            check_number("rank", rank, 0, MAX_ID)
        check_surroundings(command)
        files = (self.stdin, self.stdout, self.stderr, self.place)
        for text in (*self.mpirun, *(it for it in (self.name, *files) if it is not None)):
            check_text(text)
        name = "-" if self.name is None else self.name
        if not 0 < len(name) <= _MAX_NAME or not name.isprintable():
            raise UsageError(f"a task's name has 1 to {_MAX_NAME} printable characters.")
        if command.terminal and (self.stdin or self.stderr):
            raise UsageError("a terminal is a task's stdin and stderr.", "Give no file for those.")
        if command.is_merged and self.stderr:
            raise UsageError("stderr is either merged or has a file.", "Give one of them.")


def check_number(what: str, value: object, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise UsageError(f"{what} must be a whole number from {least} to {most}, not {value!r}.")


def check_text(text: object) -> None:
    """Raise UsageError unless the kernel can pass this text to a program."""
    if not isinstance(text, str):
        raise UsageError(f"expected text, and got {type(text).__name__}.")
    try:
        size = len(text) if text.isascii() else len(text.encode(errors="surrogateescape"))
    except UnicodeError:
        raise UsageError(f"{quoted(text)} is not valid text.") from None
    if "\0" in text:
        raise UsageError(f"{quoted(text)} holds a NUL character, which no command can.")
    if size > MAX_WORD:
        raise UsageError(f"{quoted(text)} is past the limit of 128 KiB for one argument.")


def check_words(words: object) -> None:
    if not words:
        raise UsageError("the command is empty.")
    for word in words if isinstance(words, list) else [words]:
        check_text(word)


def check_surroundings(command: Command) -> None:
    """Check a command's environment, directory, user and time limit, whatever their types."""
    if not isinstance(command.env, dict):
        raise UsageError("an environment maps names to values.")
    places = (it for it in (command.cwd, command.user, command.caller_cwd) if it is not None)
    for text in (*command.env, *command.env.values(), *places):
        check_text(text)
    for name in command.env:
        if not name or "=" in name:
            raise UsageError(f"{quoted(name)} is not the name of a variable.")
    seconds: Any = 1 if command.timeout is None else command.timeout
    if type(seconds) not in (int, float) or not 0 < seconds <= MAX_SECONDS:
        raise UsageError(f"a time limit is a number of seconds above zero, not {seconds!r}.")


def command_of(argv: Iterable[str], given: Mapping[str, Any]) -> Command:
    """A command, checked, from the keywords that the command line and Python share."""
    env, terminal = dict(given.get("env") or {}), UNATTENDED_SIZE if given.get("pty") else None
    command = Command(
        [*argv], env, given.get("cwd"), given.get("user"), given.get("timeout"), terminal
    )
    check_surroundings(command)
    return command


def options_of(ranks: Iterable[int], appends: bool, given: Mapping[str, Any]) -> Options:
    """A task's options, from such keywords."""
    cores, is_merged = given.get("cores", 1), bool(given.get("merge"))
    command = command_of([], given)._replace(cores=cores, is_merged=is_merged)
    own = given.keys() & {"name", "priority", "retries", "stdin", "stdout", "stderr"}
    return Options(command, ranks=(*ranks,), appends=appends, **{it: given[it] for it in own})


def argv_of(words: Words) -> list[str]:
    return [*ANY_SHELL, words] if isinstance(words, str) else words


def task_argv(words: Words) -> list[str]:
    """A task's arguments. A line of only a program's path and plain words needs no shell."""
    return (
        words.split() if isinstance(words, str) and _PLAIN_LINE.fullmatch(words) else argv_of(words)
    )


def name_of(words: Words, options: Options) -> str:
    """A task's name, which by default is its program's."""
    first = (words.split(None, 1) or [""])[0] if isinstance(words, str) else words[0]
    return options.name or first.rpartition("/")[2][:_MAX_NAME] or "task"


def expand(pattern: str, task_id: int, name: str, index: int | None = None) -> str:
    step = name.replace("/", "_") if name.strip(".") else "_"
    values = {"%t": str(task_id), "%x": step, "%a": str(index), "%%": "%"}
    return re.sub("%[txa%]", lambda found: values[found[0]], pattern)


def is_per_task(pattern: str) -> bool:
    return not {"%t", "%a"}.isdisjoint(re.findall("%.", pattern))


def output_files(
    options: Options, directory: str, task_id: int, name: str, index: int | None
) -> tuple[str, str | None]:
    """A task's stdout file, and its stderr file if that is another."""
    out, err = (
        expand(pattern, task_id, name, index) if pattern else f"{directory}/{task_id}.{suffix}"
        for pattern, suffix in ((options.stdout, "out"), (options.stderr, "err"))
    )
    is_merged = options.command.is_merged or options.command.terminal or out == err
    return out, None if is_merged else err
