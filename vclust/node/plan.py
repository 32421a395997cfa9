"""The plan of a job: its VMs and its time limits, as a launcher gives them to its node agents."""

from msgspec import Struct

from ..checkpoints.work import RankWork
from ..model.errors import VclustError
from ..model.hosts.placement import Placement, Slot
from ..model.request import Request
from ..model.stack.roster import Roster
from ..model.stack.wiring import roster_for
from ..protocol.net_calls import NetFault
from ..system.debug_log import ignored
from ..vm.devices import Card, Drive
from ..vm.spec import SavedVm, VmSpec


class Plan(Struct, frozen=True):
    specs: dict[str, VmSpec]  # by template; `host` has none
    boot_timeout: float  # the longest
    grace: float
    request: Request  # for a checkpoint to keep
    saved: tuple[SavedVm, ...] = ()  # each rank's, if they are restored
    # The launcher adds these, from the checkpoint that it finds when the job starts.
    work: tuple[RankWork, ...] = ()  # each rank's
    faults: tuple[NetFault, ...] = ()
    is_verified: bool = True  # else each host verifies the files of its VMs
    script_key: str = ""  # of the script that the job waits for. Any other writes to a log
    ends_commands: bool = False  # those of the host's command, which runs again
    echoes_services: bool = False  # all that they write is the job's output

    def spec(self, rank: int, slot: Slot) -> VmSpec:
        """The spec of a rank that is a VM."""
        if self.saved:
            return self.saved[rank].spec
        spec = self.specs[slot.template]
        return spec.with_volumes_of(rank) if self.request.stack else spec

    def roster(self, placement: Placement, job_dir: str, site_networks: int) -> Roster:
        """The names and addresses of the VMs. This may read each one's user-data."""
        slots = enumerate(placement.slots)
        names = [_host_names(self.spec(r, it), r, job_dir) if it.is_vm else () for r, it in slots]
        cards = max((len(vm.spec.all(Card)) for vm in self.saved), default=site_networks)
        return roster_for(self.request, names, max(cards, 1))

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
        return [*self.specs.values(), *(vm.spec for vm in self.saved)]

    @property
    def ranks_off(self) -> list[int]:
        return [rank for rank, vm in enumerate(self.saved) if vm.state.is_off]


def _host_names(spec: VmSpec, rank: int, job_dir: str) -> tuple[str, ...]:
    if spec.user_data.file:
        from ..vm.boot.user_data import read_user_data

        with ignored(VclustError):  # the VM's own host reports that
            return read_user_data(spec.for_rank(rank, job_dir).user_data.file, ()).host_names
    return spec.user_data.host_names
