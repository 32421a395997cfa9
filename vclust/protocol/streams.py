"""The frames between a client and a node agent that are not a command's own streams."""

from ..guest.command import Command, Result
from .envelope import Message

COPY_MARK = "VCLUST_COPY"  # a variable of the commands with which `cp` works
DISPLAY = "vclust:display"  # as a command, its streams lead to the VNC server of the VM's QEMU


class RunCommand(Message, frozen=True):
    """The payload of RUN. A node agent that will not run it answers REFUSED, with a `Failure`."""

    ranks: list[int]
    window: int
    command: Command
    is_for_all: bool = False  # and so not for those that are off or paused on purpose


class CommandEnded(Message, frozen=True):
    """The payload of RESULT."""

    result: Result
    is_panic: bool = False  # the guest's kernel panicked while the command ran
    is_job_ending: bool = False
