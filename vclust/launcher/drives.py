"""The launcher's account of whether VMs with persistent drives were shut down in order."""

import threading
import time
from collections.abc import Callable, Iterable

from ..model.definition import vm_name
from ..system.sockets import Message

_SILENCE_SECONDS = 150  # node agents speak every second, unless they wait for QEMU


class DriveWatch:
    def __init__(self, ranks: Iterable[int]) -> None:
        self._faults: dict[int, str | None] = dict.fromkeys(ranks)  # None until it has ended
        self._changed = threading.Condition()
        self._heard_at = 0.0
        self._is_gone = False

    @property
    def is_needed(self) -> bool:
        return bool(self._faults)

    def hear(self, event: Message) -> None:
        """Any event of the node agents, on any thread."""
        with self._changed:
            self._heard_at = time.monotonic()
            self._is_gone |= event["event"] == "gone"
            if event["event"] == "drives":
                self._faults[event["rank"]] = event["fault"]
            self._changed.notify()

    def wait(self, margin: float, on_wait: Callable[[], None]) -> str:
        """Return what went wrong, or nothing. `on_wait` is called every few seconds."""

        def is_over() -> bool:
            return self._is_gone or None not in self._faults.values()

        self._heard_at = time.monotonic()
        while time.monotonic() < self._heard_at + margin + _SILENCE_SECONDS:
            with self._changed:
                if self._changed.wait_for(is_over, 2):
                    break
            on_wait()
        faults = [
            f"{vm_name(rank)} was not shut down in order, so its drives may lack data: "
            f"{fault or 'its node agent ended or fell silent first'}"
            for rank, fault in self._faults.items()
            if fault != ""
        ]
        more = f"; the same for {len(faults) - 1} more" if len(faults) > 1 else ""
        return faults[0] + more if faults else ""
