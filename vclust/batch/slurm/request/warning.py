"""A batch job's `--signal`, which warns it of its time limit.

Slurm would send it to every process of every step, and so to the VMs. So Slurm is asked for
another signal, to the launcher alone, which then warns the script or its steps.
"""

import re
import signal
from typing import NamedTuple

from ....model.scheduler_options import Option

CARRIER = signal.SIGURG  # it does nothing to a process that does not expect it
DEFAULT = Option("signal", "B:URG@60")


class Wanted(NamedTuple):
    number: int = 0
    is_for_script: bool = False


def carried(text: str) -> tuple[Option, Wanted]:
    """The option to give Slurm in place of the user's, which is kept if it cannot be read."""
    found = re.fullmatch(r"(?:([BR]+):)?(?:SIG)?(\w+)(@[0-9]+)?", text.upper(), re.ASCII)
    flags, name, time = found.groups("") if found else ("", "", "")
    number = int(name) if name.isdigit() else signal.Signals.__members__.get(f"SIG{name}", 0)
    if not 0 < number < signal.NSIG:
        return Option("signal", text), Wanted()
    return Option("signal", f"{flags.replace('B', '')}B:URG{time}"), Wanted(number, "B" in flags)
