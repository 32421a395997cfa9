"""`net`."""

import sys
from contextlib import suppress

import click

from ...client.net.faults import Faults, fault_info
from ...jobs.vm_sets import parse_targets
from ...model.errors import UsageError
from ...model.net import units
from ...model.net.fault import NetFault
from ...system import signals
from .. import options
from ..job_selection import complete_vm, ready_job, vms_argument
from ..output.messages import TerminalReporter, say
from ..output.tables import print_json, print_table

_to = click.option(
    "--to", metavar="VMS", shell_complete=complete_vm, help="Only what they send to these."
)
_seed = click.option(
    "--seed", type=int, metavar="N", help="Repeat the random choices of this seed [a new one]."
)
_making = options.group(options.as_json, options.selection)


def _open() -> Faults:
    return Faults(*ready_job(), TerminalReporter())


def _links(faults: Faults, vms: str, to: str | None) -> tuple[list[int], list[int]]:
    return parse_targets(vms, faults.job), [] if to is None else parse_targets(to, faults.job)


def _tell(fault: NetFault, as_json: bool) -> None:
    info = fault_info(fault)
    if as_json:
        print_json(info)
    else:
        say(f"fault {info.id}: {info.description}")


@click.group(no_args_is_help=False)
def net() -> None:
    """Partition, delay, drop, throttle and capture the VMs' traffic.

    A fault holds on every host when its command returns, and lasts until it is healed. `run`,
    `ssh` and `cp` work through any fault.
    """


@net.command()
@click.argument("sides", metavar="VMS VMS...", nargs=-1, required=True, shell_complete=complete_vm)
@click.option("--one-way", is_flag=True, help="Cut only what the first side sends to the second.")
@_making
def partition(sides: tuple[str, ...], one_way: bool, as_json: bool) -> None:
    """Cut each set of VMs off from the others. A VM that is in none still reaches all.

    \b
      vclust net partition vm0 'vm[1-4]'
    """
    faults = _open()
    _tell(faults.partition([parse_targets(it, faults.job) for it in sides], one_way), as_json)


@net.command()
@vms_argument
@click.argument("time")
@click.option(
    "--jitter",
    metavar="TIME",
    callback=options.parsed(units.parse_delay),
    help="Vary each frame's delay by up to this much, either way.",
)
@_to
@_seed
@_making
def delay(
    vms: str, time: str, jitter: float | None, to: str | None, seed: int | None, as_json: bool
) -> None:
    """Delay what VMS send by TIME, such as 100ms. A ping to or from them takes that much longer."""
    seconds, faults = units.parse_delay(time), _open()
    _tell(faults.delay(*_links(faults, vms, to), seconds, jitter or 0, seed), as_json)


@net.command()
@vms_argument
@click.argument("percent")
@_to
@_seed
@_making
def loss(vms: str, percent: str, to: str | None, seed: int | None, as_json: bool) -> None:
    """Drop PERCENT of the frames that VMS send, at random."""
    share, faults = units.parse_percent(percent), _open()
    _tell(faults.loss(*_links(faults, vms, to), share, seed), as_json)


@net.command()
@vms_argument
@click.argument("speed", metavar="RATE")
@_to
@_making
def rate(vms: str, speed: str, to: str | None, as_json: bool) -> None:
    """Limit what each of VMS sends to RATE, such as 10mbit. With --to, each link has that rate."""
    bits, faults = units.parse_rate(speed), _open()
    _tell(faults.rate(*_links(faults, vms, to), bits), as_json)


@net.command()
@click.argument("numbers", metavar="[ID]...", type=int, nargs=-1)
@options.selection
def heal(numbers: tuple[int, ...]) -> None:
    """End all faults, or those with these ids."""
    _open().heal(numbers)


@net.command()
@options.as_json
@options.selection
def show(as_json: bool) -> None:
    """List the faults in force. Where two of a kind cover a link, the later one holds."""
    found = _open().describe()
    if as_json:
        print_json(found)
        return
    rows: list[list[object]] = [["ID", "FAULT"]]
    for it in found:
        note = f" (overridden by {it.overridden_by})" if it.overridden_by else ""
        rows.append([it.id, it.description + note])
    print_table(rows, ["FAULT"])


@net.command()
@click.argument("file", metavar="FILE")
@click.option(
    "-w",
    "targets",
    metavar="VMS",
    multiple=True,
    shell_complete=complete_vm,
    help="Only what these send or are sent.",
)
@options.selection
def capture(file: str, targets: tuple[str, ...]) -> None:
    """Write the VMs' traffic to FILE as a pcap, until Ctrl-C or the job's end. - is stdout.

    \b
      vclust net capture - | tshark -r -
    """
    from ...client.net.capture import Capturer

    if file == "-" and sys.stdout.isatty():
        raise UsageError("a pcap is not for a terminal.", "Name a file, or pipe it to tshark -r -.")
    jobs, job = ready_job()
    ranks = sorted({rank for it in targets for rank in parse_targets(it, job)})
    capturer = Capturer(jobs, job, TerminalReporter())
    # Unbuffered, so that nothing is left to flush at the exit.
    with open(sys.stdout.fileno(), "wb", buffering=0, closefd=False) as stdout:
        with capturer.capturing(stdout if file == "-" else file, ranks) as counts:
            with suppress(KeyboardInterrupt):
                say("capturing; Ctrl-C ends it")
                capturer.wait()
            signals.raise_on_first()  # another gives up on a reader that takes nothing
        say(f"captured {counts.frames} frames")
