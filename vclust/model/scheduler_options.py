"""Options for the scheduler, which are written as salloc's and sbatch's on every backend."""

import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from .errors import UsageError
from .text import quoted

MAX_DIRECTIVES = 1000
_WITH_VALUE = {
    "a": "array",
    "A": "account",
    "b": "begin",
    "B": "extra-node-info",
    "c": "cpus-per-task",
    "C": "constraint",
    "d": "dependency",
    "D": "chdir",
    "e": "error",
    "F": "nodefile",
    "G": "gpus",
    "i": "input",
    "J": "job-name",
    "L": "licenses",
    "m": "distribution",
    "M": "clusters",
    "n": "ntasks",
    "N": "nodes",
    "o": "output",
    "p": "partition",
    "q": "qos",
    "S": "core-spec",
    "t": "time",
    "w": "nodelist",
    "x": "exclude",
}
_ALONE = {
    "H": "hold",
    "I": "immediate",
    "k": "no-kill",
    "K": "kill-command",
    "O": "overcommit",
    "Q": "quiet",
    "s": "oversubscribe",
    "v": "verbose",
    "W": "wait",
}
_OPTIONAL_VALUE = "IkK"
# Their value may begin with a dash. The last three are the drmaa backend's.
_ANY_VALUE = {*_WITH_VALUE.values(), "native", "pe", "parallel-environment"}
# These never take the next word. Any other does, so that newer ones and plugins' need no entry.
_FLAGS = {
    *_ALONE.values(),
    *("bell", "contiguous", "exclusive", "get-user-env", "ignore-pbs", "nice", "no-bell"),
    *("no-requeue", "no-shell", "parsable", "propagate", "reboot", "requeue", "spread-job"),
    *("test-only", "use-min-nodes", "x11"),
}
# Those in common use. Slurm has more, and so have a site's plugins.
KNOWN_NAMES = {
    *_FLAGS,
    *_WITH_VALUE.values(),
    *("comment", "cpus-per-gpu", "deadline", "export", "gpus-per-node", "gpus-per-task", "gres"),
    *("hint", "mail-type", "mail-user", "mem", "mem-per-gpu", "mincpus", "ntasks-per-node"),
    *("open-mode", "profile", "reservation", "signal", "threads-per-core", "time-min", "tmp"),
    *("vm", "wrap"),
}


class Option(NamedTuple):
    name: str  # the long one, if it is known
    value: str | None = None

    @property
    def words(self) -> list[str]:
        if len(self.name) == 1:
            return [f"-{self.name}{self.value or ''}"]
        return [f"--{self.name}" if self.value is None else f"--{self.name}={self.value}"]


def value_of(options: Sequence[Option], name: str) -> str | None:
    return next((option.value for option in reversed(options) if option.name == name), None)


def number_of(options: Sequence[Option], name: str) -> int:
    """The option's value if that is a plain number, and else 0."""
    text = value_of(options, name) or ""
    return int(text) if re.fullmatch("[0-9]{1,9}", text) else 0


def _in_full(name: str) -> str:
    """Expand an abbreviation that is unique, as Slurm does. `extra` is an option of its own."""
    if name == "tasks-per-node":  # its older name
        return f"n{name}"
    known = {*_FLAGS, *_WITH_VALUE.values(), "extra", "wrap"}
    longer = [option for option in known if option.startswith(name)]
    return longer[0] if len(longer) == 1 and len(name) > 2 else name


def takes_next(word: str, following: str) -> bool:
    """Whether `following` is the value of the option `word`."""
    if word.startswith("--"):
        is_open = "=" not in word and _in_full(word[2:]) not in _FLAGS
        return is_open and (not following.startswith("-") or word[2:] in _ANY_VALUE)
    letters = word[1:].lstrip("".join(_ALONE.keys() - set(_OPTIONAL_VALUE)))
    return letters in _WITH_VALUE


def parse_options(words: Sequence[str]) -> list[Option]:
    options, left = [], list(reversed(words))
    while left:
        word = left.pop()
        if word in (":", "hetjob", "packjob"):
            raise UsageError("vclust does not run in a heterogeneous job.")
        if not word.startswith("-") or word in ("-", "--") or "\0" in word:
            raise UsageError(f"{quoted(word)} is not an option for the scheduler.")
        value = left.pop() if left and takes_next(word, left[-1]) else None
        if word.startswith("--"):
            name, equals, attached = word[2:].partition("=")
            options.append(Option(_in_full(name), attached if equals else value))
            continue
        for index, letter in enumerate(word[1:], 2):
            name = _WITH_VALUE.get(letter) or _ALONE.get(letter, letter)
            if letter not in _ALONE or letter in _OPTIONAL_VALUE:
                options.append(Option(name, word[index:] or value))
                break
            options.append(Option(name))
    return options


def parse_directives(script: bytes) -> list[Option]:
    """Read the #SBATCH lines before the first command."""
    options: list[Option] = []
    for number, line in enumerate(script.split(b"\n"), 1):
        if line.strip() and not line.lstrip().startswith(b"#"):
            break
        if line.startswith(b"#SBATCH"):
            try:
                text = line[7:].decode(errors="surrogateescape")
                options += parse_options(shlex.split(text, comments=True))
            except (ValueError, UsageError) as error:
                raise UsageError(
                    f"line {number} of the script: {str(error).rstrip('.')}."
                ) from None
        if len(options) > MAX_DIRECTIVES:
            raise UsageError(f"the script is past the limit of {MAX_DIRECTIVES} #SBATCH options.")
    return options


class UnknownOption(UsageError):
    """It is not vclust's, and either `scheduler` lacks it too, or there is none to pass it to."""

    def __init__(self, word: str, scheduler: str = "", hint: str = "") -> None:
        self.name = word.partition("=")[0] if word.startswith("--") else word[:2]
        self.scheduler = scheduler
        if scheduler:
            text = f"unrecognized option {self.name}: it is neither vclust's nor {scheduler}'s."
        else:
            text = f"No such option: {self.name}, without a scheduler."
        super().__init__(text, hint)
