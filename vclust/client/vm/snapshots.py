"""A job's snapshots."""

from ...protocol import vm_calls
from ...protocol.vm_calls import SnapshotInfo
from ..launcher_calls import LauncherClient


class Snapshots(LauncherClient):
    def take(self, name: str) -> SnapshotInfo:
        return self._ask_showing(vm_calls.TakeSnapshot(name))

    def delete(self, name: str) -> None:
        self._ask_showing(vm_calls.DeleteSnapshot(name))

    def describe(self) -> list[SnapshotInfo]:
        return self._ask_showing(vm_calls.ListSnapshots())

    def rewind(self, name: str, cancels_tasks: bool = False) -> None:
        self._ask_showing(vm_calls.Rewind(name, cancels_tasks))
