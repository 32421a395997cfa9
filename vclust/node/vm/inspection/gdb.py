"""Tells the user how to attach gdb to a VM."""

import os
import re
import shlex
from itertools import islice
from pathlib import Path

from ....images.tiny.symbols import find_symbols
from ....model.definition import vm_name
from ....protocol.envelope import Notice
from ....system.directories import make_directory
from ....system.files import write_atomically
from ....vm.boot.disk import DiskBoot
from ....vm.spec import VmSpec
from ...rank import Node

_MOST_SHOWN = 4
# An address holds 107 bytes, and gdb takes a name with a colon for a TCP port.
_ADDRESS = re.compile(r"[\w/.+-]{1,107}", re.ASCII)


def announce(node: Node, rank: int, spec: VmSpec, socket: Path) -> None:
    """Write the VM's line into the job's directory. Those of the first few VMs are also shown."""
    name, directory = vm_name(rank), make_directory(node.job_dir / "gdb")
    where = f"on {node.placement.host(rank)}, " if node.job.is_scheduled else ""
    text = f"to debug {name}, {where}run: {gdb_command(socket, _symbols(node, spec))}"
    write_atomically(directory / name, os.fsencode(f"{text}\n"), durable=False)
    vms = (number for number, slot in enumerate(node.placement.slots) if slot.is_vm)
    first = list(islice(vms, _MOST_SHOWN + 1))
    if rank in first[:_MOST_SHOWN]:
        node.tell(Notice(text))
    elif rank in first:
        node.tell(Notice(f"each VM's line for gdb is in {directory}"))


def gdb_command(socket: Path, symbols: Path | None) -> str:
    words = ["gdb", str(symbols)] if symbols else ["gdb"]
    if _ADDRESS.fullmatch(str(socket)):
        return shlex.join([*words, "-ex", f"target remote {socket}"])
    return shlex.join([*words, "-cd", str(socket.parent), "-ex", f"target remote {socket.name}"])


def _symbols(node: Node, spec: VmSpec) -> Path | None:
    boot = spec.boot
    if isinstance(boot, DiskBoot):
        return find_symbols(Path(boot.kernel)) if boot.kernel else None
    chosen = boot.chosen_kernel or (node.settings.kernel if boot.is_cached else "")
    return find_symbols(Path(chosen or boot.kernel))
