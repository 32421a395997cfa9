"""Looking into running VMs: their memory, and their QEMU's monitor."""

from .calls import RankCall


class AskMonitor(RankCall[str], frozen=True):
    command: str


InspectionCalls = AskMonitor
