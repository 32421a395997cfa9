"""`vm`: power and time."""

import re

import click

from ....client.vm.power import Power
from ....jobs.vm_sets import parse_targets
from ....model.units import parse_offset
from ....protocol.vm_calls import Verb
from ... import options
from ...job_selection import ready_job, vms_argument
from ...output.messages import TerminalReporter
from . import debugging
from .display import display

_HELP = {
    Verb.KILL: """Cut the power of VMS. Their disks keep what was synced.

    The job goes on, and `run` without -w leaves them out.
    """,
    Verb.SHUT_DOWN: "Shut VMS down in order, and return when they are off. The job goes on.",
    Verb.START: """Start VMS that are off, and return when they take commands.

    Each has its disks, its name and its addresses again, and runs its Compose file's service.
    """,
    Verb.PAUSE: "Stop the CPUs of VMS. They keep their memory and their connections.",
    Verb.RESUME: "Let paused VMS run on, with their clocks set forward.",
}


@click.group(no_args_is_help=False, commands=[*debugging.COMMANDS, display])
def vm() -> None:
    """Kill, start and pause VMs, skew their clocks, and look inside."""


def _add(verb: Verb) -> None:
    @vm.command(verb.value, help=_HELP[verb])
    @vms_argument
    @options.selection
    def switch(vms: str) -> None:
        jobs, job = ready_job()
        Power(jobs, job, TerminalReporter()).switch(verb, parse_targets(vms, job))


for _verb in Verb:
    _add(_verb)


class _WithOffset(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A space keeps a negative offset, such as -1h, from being taken for options."""
        return super().parse_args(ctx, [re.sub(r"^(?=-[0-9.])", " ", word) for word in args])


@vm.command(cls=_WithOffset)
@vms_argument
@click.argument("offset")
@options.selection
def clock(vms: str, offset: str) -> None:
    """Set the clocks of VMS to their host's plus OFFSET, such as +90s, -250ms or 2d.

    They keep that offset through reboots. 0 sets them right.
    """
    seconds = parse_offset(offset.strip())
    jobs, job = ready_job()
    Power(jobs, job, TerminalReporter()).skew_clock(parse_targets(vms, job), seconds)
