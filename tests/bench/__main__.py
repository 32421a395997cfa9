"""Measures vclust against baselines from the same run, in empty directories of its own."""

import argparse
import json
import os
import platform
import sys
import tempfile
from pathlib import Path

from vclust.config.settings import load_settings
from vclust.system.machine.resources import cpu_description
from vclust.system.spawn import adopt_orphans
from vclust.vm.qemu.binary import find_qemu

from . import (
    building,
    checkpoints,
    guests,
    huge_pages,
    iperf,
    own_software,
    registry,
    rows,
    slurm,
    snapshots,
    stacks,
    switch,
    tasks,
    wide,
)

GROUPS = rows.GROUPS | {
    "debian": guests.measure,
    "containers": own_software.containers,
    "import": own_software.importing,
    "build": building.measure,
    "compose": stacks.measure,
    "mounts": own_software.mounts,
    "checkpoints": checkpoints.measure,
    "snapshots": snapshots.measure,
    "huge-pages": huge_pages.measure,
    "switch": switch.measure,
    "iperf": iperf.measure,
    "wide": wide.measure,
    "registry": registry.measure,
    "slurm": slurm.measure,
    "tasks": tasks.measure,
}


def figure(value, unit):
    return f"{value:.3g} {unit}" if value < 1000 else f"{value:.0f} {unit}"


def print_table(results):
    table = [("Work", "Median", "Baseline", "Its median", "Ratio", "Target", "Met")]
    for row in results:
        target = f"<= {row.at_most}" if row.at_most else row.at_least and f">= {row.at_least}"
        base = row.baseline and (
            row.baseline,
            figure(row.baseline_value, row.unit),
            f"{row.ratio:.2f}",
        )
        met = {True: "yes", False: "NO", None: ""}[row.met]
        table.append(
            (row.work, figure(row.value, row.unit), *(base or [""] * 3), target or "", met)
        )
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    for line in table:
        print("| " + " | ".join(map(str.ljust, line, widths)) + " |")


def main():
    groups = ["first", *GROUPS]
    parser = argparse.ArgumentParser("bootstrap bench", description=__doc__)
    parser.add_argument("--only", choices=groups, action="append", help="may be repeated")
    parser.add_argument("--runs", type=int, default=5, help="of each slow row; more of quick ones")
    parser.add_argument("--json", default="bench.json", metavar="FILE", help="or - for stdout")
    arguments = parser.parse_args()
    chosen = arguments.only or groups
    if os.getuid() and "slurm" in chosen:
        print("leaving out slurm, whose lab needs root", file=sys.stderr)
        chosen = [name for name in chosen if name != "slurm"]
    adopt_orphans()
    with tempfile.TemporaryDirectory(prefix="vclust-bench-") as directory:
        os.environ.pop("VCLUST_JOB_ID", None)
        os.environ["VCLUST_LOCAL_DIR"] = f"{directory}/local"
        os.environ["XDG_DATA_HOME"] = f"{directory}/data-home"
        os.environ["XDG_STATE_HOME"] = f"{directory}/state"
        os.environ["XDG_CACHE_HOME"] = f"{directory}/cache"
        os.environ["XDG_CONFIG_HOME"] = f"{directory}/config"
        (configuration := Path(directory, "config/vclust")).mkdir(parents=True)
        (configuration / "batch.yaml").write_text("type: local\n")  # this machine has salloc
        (scratch := Path(directory, "empty")).mkdir()
        qemu, results = find_qemu(load_settings()), []
        try:
            for name in filter(chosen.__contains__, groups):
                print(f"measuring: {name}", file=sys.stderr)
                results += (
                    rows.first_use() if name == "first" else GROUPS[name](arguments.runs, scratch)
                )
        finally:
            rows.stop_etcd()
    machine = {
        "cpu": cpu_description()["model name"],
        "cpus": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
        "qemu": qemu.version,
        "accelerator": qemu.accelerator,
    }
    records = [row._asdict() | {"ratio": row.ratio, "met": row.met} for row in results]
    report = json.dumps({"machine": machine, "runs": arguments.runs, "rows": records}, indent=2)
    if arguments.json == "-":
        print(report)
    else:
        Path(arguments.json).write_text(report + "\n")
        print(", ".join(f"{name}: {value}" for name, value in machine.items()), end="\n\n")
        print_table(results)
        print(f"\nThe same as JSON: {arguments.json}")


if __name__ == "__main__":
    main()
