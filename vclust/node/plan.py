"""What a launcher tells its node agents."""

from typing import Any, NamedTuple

from ..model.placement import Placement, Slot
from ..vm.spec import SavedVm, VmSpec


class Plan(NamedTuple):
    designs: dict[str, VmSpec]  # by template; `host` has none
    boot_timeout: float  # the longest
    grace: float
    request: dict[str, Any]  # for a checkpoint to keep
    saved: tuple[SavedVm, ...] = ()  # each rank's, if they are restored

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {
            "designs": {name: design._asdict() for name, design in self.designs.items()},
            "saved": [vm.to_json() for vm in self.saved],
        }

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "Plan":
        designs = {name: VmSpec.from_json(design) for name, design in value["designs"].items()}
        saved = tuple(map(SavedVm.from_json, value["saved"]))
        return cls(**value)._replace(designs=designs, saved=saved)

    def design(self, rank: int, slot: Slot) -> VmSpec:
        """Of a VM."""
        return self.saved[rank].design if self.saved else self.designs[slot.template]

    def cpus(self, rank: int, slot: Slot) -> int:
        """Those that its commands see."""
        if self.saved:
            return self.saved[rank].cpus
        return slot.cpus - (self.designs[slot.template].emulator_cores if slot.is_vm else 0)

    def ranks_with_drives(self, placement: Placement) -> list[int]:
        slots = enumerate(placement.slots)
        return [rank for rank, slot in slots if slot.is_vm and self.design(rank, slot).drives]

    @property
    def needs_ssh_keys(self) -> bool:
        return any(design.layers for design in self.all_designs)

    @property
    def all_designs(self) -> list[VmSpec]:
        return [*self.designs.values(), *(vm.design for vm in self.saved)]
