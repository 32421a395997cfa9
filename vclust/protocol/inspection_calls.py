"""Looking into running VMs: their memory, and their QEMU's monitor."""

from .calls import RankCall


class AskMonitor(RankCall[str], frozen=True):
    """Its result is what QEMU's human monitor has printed, which is untrusted text."""

    command: str


class DumpMemory(RankCall[None], frozen=True):
    """Write QEMU's dump into a file that the client has made, from that offset on."""

    file: str
    offset: int


InspectionCalls = AskMonitor | DumpMemory
