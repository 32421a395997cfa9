"""`top`."""

import os
import sys
import time
from collections.abc import Sequence

import click

from ....client.vm.usage import INTERVAL, Reading, Usage, VmUsage, checked_interval
from ....model.text import printable
from ....model.units import parse_timeout
from ... import options
from ...job_selection import ready_job
from ...output.messages import TerminalReporter
from ...output.tables import print_json, print_table

_NAMES = ["VM", "TEMPLATE", "HOST", "STATE"]
_FIGURES = ["CPU%", "MEMORY", "READ/s", "WRITE/s", "NET-IN/s", "NET-OUT/s"]
_FIGURE_WIDTH = 5
_SPARE_COLUMNS = "TEMPLATE", "HOST"  # a narrow terminal does without these


def _size(count: float | None) -> str:
    if count is None:
        return "-"
    for prefix in ("", "K", "M", "G"):
        if count < 999.5:
            return f"{count:.1f}{prefix}" if prefix and count < 9.95 else f"{count:.0f}{prefix}"
        count /= 1024
    return f"{count:.1f}T"


def _columns(vms: Sequence[VmUsage]) -> dict[str, list[str]]:
    """Each has its title first, and cells of one width."""
    rows = [_NAMES + _FIGURES]
    for it in vms:
        cpu = "-" if it.cpu_percent is None else f"{it.cpu_percent:.0f}"
        rates = it.disk_read_rate, it.disk_write_rate, it.net_receive_rate, it.net_send_rate
        words = map(printable, (it.name, it.template, it.host, it.state))
        rows.append([*words, cpu, *map(_size, (it.resident_bytes, *rates))])
    columns = {}
    for cells in zip(*rows, strict=True):
        width = max(map(len, cells))
        columns[cells[0]] = [
            it.ljust(width) if cells[0] in _NAMES else it.rjust(max(width, _FIGURE_WIDTH))
            for it in cells
        ]
    return columns


def screenful(label: str, vms: Sequence[VmUsage], width: int, height: int) -> list[str]:
    """The lines for a terminal of that size. If not all VMs fit, it shows the busiest."""
    room, heading = max(height - 2, 0), f"job {printable(label)}: {len(vms)} VMs"
    if len(vms) > room:
        vms = sorted(vms, key=lambda it: -(it.cpu_percent or 0))[:room]
        heading += f", of which the {room} busiest"
    columns = _columns(vms)
    for title in _SPARE_COLUMNS:
        if sum(len(it[0]) + 2 for it in columns.values()) - 2 > width:
            del columns[title]
    lines = [f"{heading}. q quits", *map("  ".join, zip(*columns.values(), strict=True))]
    return [line[:width] for line in lines[:height]]


def _watch(usage: Usage, interval: float) -> None:
    from ...output.screen import full_screen

    before: Reading = {}
    with full_screen() as screen:
        while True:
            now = usage.read()
            vms, before = usage.compare(now, before), now
            deadline = time.monotonic() + interval
            while (left := deadline - time.monotonic()) > 0:
                screen.draw(screenful(usage.job.label, vms, *screen.size))
                if b"q" in screen.keys(left).lower():
                    return


@click.command()
@click.option(
    "--interval",
    metavar="SECONDS",
    callback=options.parsed(lambda text: checked_interval(parse_timeout(text))),
    help=f"The time over which rates are measured [{INTERVAL:g}].",
)
@options.as_json
@options.selection
def top(interval: float | None, as_json: bool) -> None:
    """Show each VM's host, state, CPU, memory, disk and network use.

    On a terminal it goes on until q or Ctrl-C. Elsewhere, and with --json, it prints once.
    """
    usage, interval = Usage(*ready_job(), TerminalReporter()), interval or INTERVAL
    if as_json:
        print_json(usage.measure(interval))
    elif sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
        _watch(usage, interval)
    else:
        print_table(zip(*_columns(usage.measure(interval)).values(), strict=True))
