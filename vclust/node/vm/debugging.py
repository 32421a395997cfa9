"""Ways into a VM for work on its kernel: gdb's socket, a dump, and QEMU's monitor."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, assert_never

from ...model.definition import vm_name
from ...protocol.inspection_calls import AskMonitor, DumpMemory, InspectionCalls
from ...protocol.peer import SendUpdate
from ...system import sockets
from ...vm.spec import VmSpec
from ..rank import Node

if TYPE_CHECKING:
    from .rank import VmRank


@contextmanager
def debug_servers(node: Node, rank: int, spec: VmSpec) -> Iterator[tuple[list[str], list[int]]]:
    """The arguments and the descriptors that give each of the VM's QEMUs its servers.

    Those are the user's monitor, and gdb's server if the spec asks for it.
    """
    arguments, fds = list[str](), list[int]()
    with ExitStack() as held:

        def serve(name: str, *option: str) -> Path:
            path = _socket_path(node, rank, name)
            held.callback(path.unlink, missing_ok=True)
            fds.append(fd := held.enter_context(sockets.listen(path)).fileno())
            path.chmod(0o600)
            arguments.extend(("-chardev", f"socket,id={name},fd={fd},server=on,wait=off", *option))
            return path

        serve("qmp", "-mon", "chardev=qmp,mode=control")
        if spec.debugging.gdb:
            from .inspection.gdb import announce

            announce(node, rank, spec, serve("gdb", "-gdb", "chardev:gdb"))
        yield arguments, fds


async def carry_out(
    node: Node, rank: int, vm: "VmRank", call: InspectionCalls, send_update: SendUpdate
) -> object:
    guest, _ = vm.running(is_up=False)
    match call:
        case AskMonitor():
            from .inspection.monitor import ask

            return await ask(_socket_path(node, rank, "qmp"), call.command)
        case DumpMemory():
            from .inspection.dump import write_dump

            with vm.reserved():
                await write_dump(guest.qemu, node.placement.host(rank), call, send_update)
            return None
    assert_never(call)


def _socket_path(node: Node, rank: int, name: str) -> Path:
    return node.cluster_dir / f"{vm_name(rank)}.{name}"
