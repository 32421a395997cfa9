"""The VM in which steps run. It is a local job, with the image so far as a disk to work on."""

import codecs
import json
import os
import re
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from ...config.settings import Settings
from ...guest.building.orders import COMMAND, SCRATCH
from ...guest.command import EXITED, Command
from ...guest.wire import Kind, Payload
from ...model.container import ROOT_SIZE
from ...model.definition import BUILT_IN
from ...model.errors import Cause, UsageError, VclustError
from ...model.report import Reporter
from ...model.request import Disk, Request
from ...model.text import printable
from ...model.units import format_size
from ...protocol.usage_calls import MeasureUsage
from ...system.machine import resources
from ...vm.qemu.binary import kvm_obstacle
from ..allocation.launcher_process import held
from ..checkpoints import Machines
from ..jobs import Jobs
from ..run.execution import Execution
from .options import DEFAULT_CPUS, DEFAULT_MEMORY, Options, StepFailed
from .steps import Stage

_SHOWN_LINES = 30
_MAX_LINE = 2000
_KILLED = 137


class Machine:
    """`layers` are those of its disk as of the last `save`."""

    def __init__(
        self,
        stage: Stage,
        layers: list[Path],
        options: Options,
        settings: Settings,
        reporter: Reporter,
    ) -> None:
        self.layers = layers
        self.caches: set[str] = set()  # the cache mounts that it has been given
        self._kind = "container" if stage.config else "cloud"
        cpus, memory = _size(options, settings)
        request = Request(
            "tiny",
            name=f"build-{os.urandom(4).hex()}",
            cpus=cpus,
            memory_per_cpu=-(-memory // cpus),
            backend="local",
            cold=not stage.config,  # a warm image knows another size, and no partitions
            disks=(Disk(ROOT_SIZE >> 20, SCRATCH),),
            built_disk=(tuple(map(str, layers)), stage.size),
        )
        self._held = ExitStack()
        self._job = self._held.enter_context(held(request, reporter))
        self._machines = Machines(Jobs(), self._job, reporter)

    def close(self) -> None:
        self._held.close()

    def do(
        self,
        *order: object,
        stdin: IO[bytes] | None = None,
        stdout: IO[bytes] | None = None,
        on_line: Callable[[str], None] = lambda line: None,
    ) -> None:
        """Have the agent follow an order. What it writes goes to `stdout`, or else `on_line`."""
        output = _Lines(on_line)

        def hear(rank: int, kind: Kind, data: Payload) -> None:
            if stdout and kind is Kind.STDOUT:
                stdout.write(data)
            else:
                output.feed(bytes(data))

        command = Command([COMMAND, self._kind, json.dumps(order)], {})
        if stdin:
            stdin.seek(0)
        execution = Execution(self._job, [0], command, stdin.fileno() if stdin else None, hear)
        result = execution.wait()[0]
        output.end()
        if result.status and result.outcome == EXITED:
            self._check_space()
        if result.outcome != EXITED and result.status != _KILLED:
            raise VclustError(
                f"the build's VM {result.reason or 'has failed'}.", cause=Cause.VM_LOST
            )
        if result.status:
            raise StepFailed(_failure(result.status, order[0] == "run", [*output.last]))

    def save(self, directory: Path, near: list[Path]) -> list[Path]:
        """Make a layer of what has been written, in that directory."""
        try:
            disk = self._machines.copy_disk(0, directory, near)
        except VclustError as error:
            if error.cause is Cause.GUEST:  # its file system may have given up
                self._check_space()
            raise
        self._check_space()  # a program does not hear of a write that fails after it has ended
        self.layers = [directory / name for name in disk.layers]
        return self.layers

    def _check_space(self) -> None:
        """Raise if the host's disk has been full, which the guest sees as an I/O error."""
        if any(it.lacks_space for it in self._machines.ask(MeasureUsage([0]))):
            raise VclustError(
                "No space left on device for the build's disk.",
                "Make room, or set `local-dir` in config.yaml to a larger disk.",
                Cause.NO_SPACE,
            )


def _size(options: Options, settings: Settings) -> tuple[int, int]:
    """Its CPUs and its MiB. Each size needs a warm image, so the defaults are few."""
    if (options.cpus or 1) > (most := len(resources.allowed_cpus())):
        raise UsageError(f"its VM cannot have {options.cpus} CPUs, as you have {most} here.")
    is_emulated = settings.accelerator == "tcg" or kvm_obstacle()
    cpus = 1 if is_emulated else min(DEFAULT_CPUS, most)
    free, memory = resources.available_memory(0), DEFAULT_MEMORY
    while memory > max(free // 2, BUILT_IN["tiny"].memory):
        memory //= 2
    if (memory := options.memory or memory) > free:
        raise UsageError(
            f"its VM needs {format_size(memory)} of memory, and {format_size(free)} is available.",
            "Ask for less with --memory.",
        )
    return options.cpus or cpus, memory


def _failure(status: int, is_run: bool, lines: list[str]) -> str:
    if not is_run and lines:
        return f"failed: {' '.join(lines)}."
    text = f"failed with status {status}."
    if status == _KILLED:
        text += " It may have run out of memory, which --memory sets."
    shown = "".join(f"\n  {line}" for line in lines)
    return f"{text} Its output ends with:{shown}" if lines else text


class _Lines:
    """Cuts a guest's output into lines that are safe to show, and keeps the last."""

    def __init__(self, on_line: Callable[[str], None]) -> None:
        self._on_line = on_line
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._rest = ""
        self.last: deque[str] = deque(maxlen=_SHOWN_LINES)

    def feed(self, data: bytes) -> None:
        *lines, self._rest = (self._rest + self._decoder.decode(data)).split("\n")
        for line in lines:
            self._take(line)
        if len(self._rest) > _MAX_LINE:
            self.end()

    def end(self) -> None:
        if self._rest:
            self._take(self._rest)
        self._rest = ""

    def _take(self, line: str) -> None:
        """Of a line that is drawn again and again, only the last state counts."""
        line = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", line).rstrip("\r").rpartition("\r")[2]
        self._on_line(line := printable(line, keep="\t"))
        self.last.append(line[:_MAX_LINE])
