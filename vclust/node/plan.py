"""The plan of a job: its VMs and its time limits, as a launcher gives them to its node agents."""

from msgspec import Struct

from ..checkpoints.work import RankWork
from ..model.placement import Placement, Slot
from ..model.request import Request
from ..vm.devices import Drive
from ..vm.spec import SavedVm, VmSpec


class Plan(Struct, frozen=True):
    specs: dict[str, VmSpec]  # by template; `host` has none
    boot_timeout: float  # the longest
    grace: float
    request: Request  # for a checkpoint to keep
    saved: tuple[SavedVm, ...] = ()  # each rank's, if they are restored
    # The launcher adds these, from the checkpoint that it finds when the job starts.
    work: tuple[RankWork, ...] = ()  # each rank's
    is_verified: bool = True  # else each host verifies the files of its VMs
    script_key: str = ""  # of the script that the job waits for. Any other writes to a log
    ends_commands: bool = False  # those of the host's command, which runs again

    def spec(self, rank: int, slot: Slot) -> VmSpec:
        """The spec of a rank that is a VM."""
        return self.saved[rank].spec if self.saved else self.specs[slot.template]

    def work_of(self, rank: int) -> RankWork:
        return self.work[rank] if self.work else RankWork()

    def cpus(self, rank: int, slot: Slot) -> int:
        """The number of CPUs that a rank's commands see."""
        if not slot.is_vm:
            return slot.cpus
        size = self.spec(rank, slot).size
        return size.cpus or slot.cpus - size.emulator_cores

    def ranks_with_drives(self, placement: Placement) -> list[int]:
        slots = enumerate(placement.slots)
        return [rank for rank, slot in slots if slot.is_vm and self.spec(rank, slot).all(Drive)]

    @property
    def needs_ssh_keys(self) -> bool:
        return any(spec.boot.has_init for spec in self.all_specs)

    @property
    def all_specs(self) -> list[VmSpec]:
        return [*self.specs.values(), *(vm.spec for vm in self.saved if not vm.is_off)]

    @property
    def ranks_off(self) -> list[int]:
        return [rank for rank, vm in enumerate(self.saved) if vm.is_off]
