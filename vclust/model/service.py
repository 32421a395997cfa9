"""How services are named, and where their output is."""

import re
import signal
from pathlib import Path

from .definition import vm_name
from .errors import UsageError
from .text import quoted

MAX_SERVICES = 256  # in one VM
MAX_TAGS = 32
_REWOUND = "[vclust: rewound to "
HEALTHCHECK_MARK = "VCLUST_HEALTHCHECK"  # a variable of each such command


def check_name(name: str) -> str:
    """Check a service's name. It is more than digits, so that it is never a task's id."""
    if not isinstance(name, str) or not re.fullmatch(r"(?![0-9]+$)\w[\w.-]{0,63}", name, re.A):
        raise UsageError(
            f"{quoted(str(name))} is not a service's name.",
            "Use up to 64 letters, digits, '_', '.' and '-', and begin with a letter.",
        )
    return name


def check_tag(tag: str) -> str:
    if not isinstance(tag, str) or not tag.isprintable() or not re.fullmatch(r"[^\s,]{1,64}", tag):
        raise UsageError(
            f"{quoted(str(tag))} is not a tag.", "Use up to 64 characters, with no space or comma."
        )
    return tag


def parse_signal(value: str | int) -> int:
    word = str(int(value) if isinstance(value, int) else value).upper()
    if re.fullmatch(r"[0-9]{1,2}", word) and 0 < int(word) <= signal.SIGRTMAX:
        return int(word)
    if found := re.fullmatch(r"(?:SIG)?(RTMIN\+|RTMAX-)([0-9]|1[0-5])", word):
        offset = int(found[2])
        return signal.SIGRTMIN + offset if found[1] == "RTMIN+" else signal.SIGRTMAX - offset
    if number := signal.Signals.__members__.get("SIG" + word.removeprefix("SIG")):
        return int(number)
    raise UsageError(f"{quoted(str(value))} is not a signal.", "Write TERM, SIGINT, 9 or the like.")


def log_path(job_dir: Path, name: str, rank: int) -> Path:
    return job_dir / f"logs/services/{name}.{vm_name(rank)}.log"


def rewind_mark(snapshot: str) -> bytes:
    """The line that a rewind adds to each console's and service's log."""
    return f"{_REWOUND}{snapshot}]".encode()


def since_rewind(log: str, snapshot: str = "") -> str:
    """What follows a log's last `rewind_mark`, of that snapshot or of any; or else all of it."""
    mark = rewind_mark(snapshot).decode() if snapshot else _REWOUND
    _, is_marked, rest = f"\n{log}".rpartition(f"\n{mark}")
    return rest.partition("\n")[2] if is_marked else log


def older_log(log: Path) -> Path:
    """Where a service's log or a console's goes when it is full."""
    return log.with_name(log.name + ".1")
