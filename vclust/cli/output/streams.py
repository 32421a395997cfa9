"""Where `run` puts the output of its ranks."""

import os
import select

from ...guest.wire import Kind, Payload
from ...model.definition import vm_name
from ...model.errors import VclustError

# A longer line is broken, so that memory does not grow with the output.
MAX_LINE = 1 << 20
_FD = {Kind.STDOUT: 1, Kind.STDERR: 2}


class Plain:
    """One VM's output, passed on byte for byte."""

    def __init__(self) -> None:
        self.writes = 0  # odd during a write, so that a stalled reader can be recognised

    def feed(self, rank: int, kind: Kind, data: Payload) -> None:
        self._write(kind, data)

    def finish(self) -> None:
        """Write what is held back, since no more output will come."""

    def _write(self, kind: Kind, data: Payload | bytearray) -> None:
        view = memoryview(data)
        while view:
            self.writes += 1
            try:
                view = view[os.write(_FD[kind], view) :]
            except BlockingIOError:  # another program has made it non-blocking
                select.select([], [_FD[kind]], [])
            except BrokenPipeError:
                raise
            except OSError as error:
                raise VclustError(f"cannot write the output: {error.strerror}.") from None
            finally:
                self.writes += 1


class Labelled(Plain):
    """Several VMs' output, as whole lines after the name of their VM."""

    def __init__(self) -> None:
        super().__init__()
        self._unfinished: dict[tuple[int, Kind], bytearray] = {}

    def feed(self, rank: int, kind: Kind, data: Payload) -> None:
        held = self._unfinished.setdefault((rank, kind), bytearray())
        held += data
        end = held.rfind(b"\n", len(held) - len(data)) + 1
        if end or len(held) > MAX_LINE:
            lines = held[: end or MAX_LINE]
            del held[: len(lines)]
            self._write_lines(rank, kind, lines)

    def finish(self) -> None:
        for (rank, kind), held in sorted(self._unfinished.items()):
            if held:
                self._write_lines(rank, kind, held)

    def _write_lines(self, rank: int, kind: Kind, lines: bytearray) -> None:
        label = f"{vm_name(rank)}: ".encode()
        self._write(kind, label + lines.removesuffix(b"\n").replace(b"\n", b"\n" + label) + b"\n")
