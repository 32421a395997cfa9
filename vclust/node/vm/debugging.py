"""Ways into a VM for work on its kernel: gdb's socket, a dump, and QEMU's monitor."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ...protocol.inspection_calls import InspectionCalls
from ...protocol.peer import SendUpdate
from ...vm.spec import VmSpec
from ..rank import Node

if TYPE_CHECKING:
    from .rank import VmRank


@contextmanager
def gdb_listener(node: Node, rank: int, spec: VmSpec) -> Iterator[tuple[list[str], list[int]]]:
    """The arguments and the descriptors that give each of the VM's QEMUs its gdb server."""
    yield [], []


async def carry_out(
    node: Node, rank: int, vm: "VmRank", call: InspectionCalls, send_update: SendUpdate
) -> object:
    return ""
