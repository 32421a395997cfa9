"""Dumping a VM's memory, and asking its QEMU's monitor."""

import os
import re
from pathlib import Path

from ...model.errors import UsageError, VclustError, os_errors_as
from ...model.text import printable
from ...protocol.inspection_calls import AskMonitor, DumpMemory
from ..launcher_calls import LauncherClient

# QEMU's human monitor has no status, only these words.
_MISUSE = re.compile(r'\Aunknown command: |^Try "help .*" for more information$', re.MULTILINE)
_FAILURE = "Error: "


class Inspector(LauncherClient):
    """Looks into a job's VMs, whether they run, are paused or have panicked."""

    def dump(self, rank: int, file: str | os.PathLike[str]) -> None:
        """Write the VM's memory and registers to a new file, which gdb and crash open."""
        from ...vm.dumps.kernel_core import HEADER_ROOM, complete

        if os.fspath(file) in ("", "-"):
            raise UsageError("a dump needs the name of a file, and cannot go to stdout.")
        path = Path(os.path.abspath(file))
        _check_absent(path)
        draft = path.with_name(f".vclust-dump-{os.urandom(8).hex()}")
        with os_errors_as(UsageError, f"cannot write {path}"):
            draft.touch(0o600, exist_ok=False)
        try:
            self._ask_showing(DumpMemory([rank], str(draft), HEADER_ROOM))
            with os_errors_as(VclustError, f"cannot write {path}"):
                with self._reporter.working("finding the kernel"), draft.open("r+b") as opened:
                    findings = complete(opened.fileno())
                _publish(draft, path)
        finally:
            draft.unlink(missing_ok=True)
        tell = self._reporter.notice
        if not findings.has_kernel:
            tell("no 64-bit Linux runs in the VM, so the dump has only physical addresses")
        if findings.lacks_addresses:
            tell("the kernel has so many mappings that gdb will miss some; crash finds them all")
        if offset := findings.kaslr_offset:
            tell(f"KASLR has moved the kernel, so tell gdb: symbol-file -o {offset:#x} vmlinux")

    def monitor(self, rank: int, command: str) -> str:
        """Run a command of QEMU's human monitor. Return its output, made safe for a terminal."""
        if not command.strip() or not command.isprintable():
            raise UsageError("a command for the monitor is one line of text.", "Try `help`.")
        (answer,) = self._ask_showing(AskMonitor([rank], command))
        lines = answer.replace("\r\n", "\n").split("\n")
        text = "\n".join(printable(line, keep="\t") for line in lines)
        if _MISUSE.search(text):
            raise UsageError(f"QEMU's monitor says: {text.strip()}")
        if text.startswith(_FAILURE):
            raise VclustError(f"QEMU's monitor says: {text.removeprefix(_FAILURE).strip()}")
        return text


def _check_absent(path: Path) -> None:
    if os.path.lexists(path):
        raise UsageError(f"{path} exists already.", "Remove it, or choose another name.")


def _publish(draft: Path, path: Path) -> None:
    try:
        os.link(draft, path)  # unlike a rename, this replaces nothing
    except OSError:  # the name has been taken meanwhile, or the file system has no links
        _check_absent(path)
        draft.rename(path)
