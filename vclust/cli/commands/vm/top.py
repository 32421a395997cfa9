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
from ...output.columns import Columns, Priorities
from ...output.messages import TerminalReporter
from ...output.tables import print_json, print_table
from ...output.widths import clipped

_NAMES = ["VM", "TEMPLATE", "HOST", "STATE"]
_FIGURES = ["CPU%", "MEMORY", "READ/s", "WRITE/s", "NET-IN/s", "NET-OUT/s"]
_FIGURE_WIDTH = 5
_SPARE = "TEMPLATE", "HOST", "READ/s", "WRITE/s", "NET-IN/s", "NET-OUT/s"


def _size(count: float | None) -> str:
    if count is None:
        return "-"
    for prefix in ("", "K", "M", "G"):
        if count < 999.5:
            return f"{count:.1f}{prefix}" if prefix and count < 9.95 else f"{count:.0f}{prefix}"
        count /= 1024
    return f"{count:.1f}T"


def _rows(vms: Sequence[VmUsage]) -> list[list[str]]:
    """The titles come first. Figures are aligned to the right."""
    rows = [_NAMES + _FIGURES]
    for it in vms:
        cpu = "-" if it.cpu_percent is None else f"{it.cpu_percent:.0f}"
        rates = it.disk_read_rate, it.disk_write_rate, it.net_receive_rate, it.net_send_rate
        words = map(printable, (it.name, it.template, it.host, it.state))
        rows.append([*words, cpu, *map(_size, (it.resident_bytes, *rates))])
    for at in range(len(_NAMES), len(rows[0])):
        width = max(_FIGURE_WIDTH, *(len(row[at]) for row in rows))
        for row in rows:
            row[at] = row[at].rjust(width)
    return rows


def screenful(label: str, vms: Sequence[VmUsage], width: int, height: int) -> list[str]:
    """The lines for a terminal of that size. If not all VMs fit, it shows the busiest."""
    room, heading = max(height - 2, 0), f"job {printable(label)}: {len(vms)} VMs"
    if len(vms) > room:
        vms = sorted(vms, key=lambda it: -(it.cpu_percent or 0))[:room]
        heading += f", of which the {room} busiest"
    rows = _rows(vms)
    table = Columns(rows[0], Priorities(spare=_SPARE), width).lines(rows)
    return [clipped(line, width) for line in [f"{heading}. q quits", *table][:height]]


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
        print_table(_rows(usage.measure(interval)), spare=_SPARE)
