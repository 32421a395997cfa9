"""Reads a kernel's panic or halt from its console, where alone it can announce them."""

import re
from typing import NamedTuple

from ..model.states import VmState
from ..model.text import printable

_SIGN = re.compile(rb"Kernel panic - not syncing|reboot: (Power off not available: )?System halted")
_OOPS = re.compile(r"BUG: |Oops|general protection fault|kernel BUG at|Kernel panic - ")
_BEFORE, _MOST = 8 << 10, 32 << 10
_LINES = 80


class Stall(NamedTuple):
    """Why a VM that still has its QEMU does not run."""

    state: VmState
    reason: str
    oops: str = ""


class PanicReader:
    """Keeps the console's text around the first sign of a panic or a halt."""

    def __init__(self) -> None:
        self._text = b""
        self._has_sign = False

    def hear(self, data: bytes) -> bool:
        """Take in the console's output. Return whether it is the first sign of a panic or halt."""
        if self._has_sign:
            self._text = (self._text + data)[:_MOST]
            return False
        start = max(0, len(self._text) - 64)
        self._text += data
        if found := _SIGN.search(self._text, start):
            self._has_sign, self._text = True, self._text[max(0, found.start() - _BEFORE) :]
        elif len(self._text) > 2 * _BEFORE:
            self._text = self._text[-_BEFORE:]
        return self._has_sign

    def take(self) -> Stall | None:
        """The panic or halt that the console has shown since the last call, if any."""
        text, has_sign = self._text[:_MOST].decode(errors="replace"), self._has_sign
        self._text, self._has_sign = b"", False
        if not has_sign:
            return None
        panic = re.search(r"Kernel panic - not syncing:? *([^\r\n]*)", text)
        if not panic:
            return Stall(VmState.HALTED, "has halted")
        lines = [printable(line.rstrip()[:200], "\t") for line in text.splitlines() if line.strip()]
        first = next((index for index, line in enumerate(lines) if _OOPS.search(line)), 0)
        reason = f"crashed, as its kernel panicked: {printable(panic[1][:200])}"
        oops = "".join(f"{line}\n" for line in lines[first : first + _LINES])
        return Stall(VmState.PANICKED, reason, oops)
