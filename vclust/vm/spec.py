"""How to make the VMs of one template: all that its keys, its image and the request say."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..model.errors import UsageError
from ..model.request import Mount, Use

# Known only on the VM's host. All other variables are replaced before a job is submitted.
RANK, CLUSTER_DIR = "%{vm_rank}", "%{clusterdir}"
_FILES = ("kernel", "initramfs", "runtime", "firmware", "firmware_variables")


class Drive(NamedTuple):
    path: str
    cache: str
    mmp: str  # yes, cluster or no
    format: str  # empty: raw, by default


class VmSpec(NamedTuple):
    """Checkpoints store it, so fields are only ever added, with defaults."""

    name: str
    kernel: str = ""
    initramfs: str = ""  # tiny has this, and no layers
    layers: tuple[str, ...] = ()  # of its disk, from the base up
    disk_size: int = 0
    image: str = ""  # the name that `save` adds a revision to
    home: str = ""  # the repository or checkpoint that has its files
    revision: str = ""  # their id there
    is_cached: bool = False  # vclust has made tiny or the runtime, and can again on another host
    chosen_kernel: str = ""  # which it made tiny from
    runtime: str = ""  # the agent, for a guest with a disk
    cloud_init: bool = True
    user_data: str = ""  # its bytes as Latin-1
    user_data_file: str = ""  # if that has a late variable
    instance_id: str = ""
    mounts: tuple[Mount, ...] = ()
    share_kind: str = ""  # 9p or virtiofs; empty for the first that the guest has
    drives: tuple[Drive, ...] = ()
    nat: bool = False
    warm: bool = False
    boot_timeout: float = 60
    firmware: str = ""  # `uefi` until the host has found its file
    firmware_variables: str = ""
    custom_args: tuple[str, ...] = ()
    qemu_bin: str = ""
    machine_type: str = ""
    cpu_model: str = ""
    nic_model: str = "virtio-net"
    disk_model: str = "virtio"
    disk_cache: str = "unsafe"
    emulator_cores: int = 0
    bind_vcpus: bool = False
    user_network: bool = False  # NAT through QEMU, which shows the host's loopback
    host_names: tuple[str, ...] = ()  # that its user-data gives it, the host name first
    account: tuple[str, ...] = ()  # the shell and the groups that its user-data gives the owner
    self_mounted: tuple[str, ...] = ()  # the tags of the shares that its user-data mounts

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "VmSpec":
        fields: dict[str, Any] = {k: tuple(v) if type(v) is list else v for k, v in value.items()}
        fields["mounts"] = tuple(Mount(*mount) for mount in value["mounts"])
        fields["drives"] = tuple(Drive(*drive) for drive in value["drives"])
        return cls(**fields)

    @property
    def files(self) -> list[str]:
        """Those that QEMU only reads."""
        return [path for path in (*(getattr(self, name) for name in _FILES), *self.layers) if path]

    @property
    def made_files(self) -> list[str]:
        """Those that vclust makes in its cache, if it `is_cached`. Each is empty until then."""
        return [self.runtime] if self.layers else [self.kernel, self.initramfs]

    @property
    def uses(self) -> set[Use]:
        """Its image or checkpoint, and the entries of vclust's cache."""
        entries = (Path(path).parent for path in self.made_files if path and self.is_cached)
        uses = {Use(str(entry.parent), entry.name) for entry in entries}
        return uses | {Use(self.home, self.revision)} if self.home else uses

    def with_files(self, change: Callable[[str], str]) -> "VmSpec":
        changed: dict[str, Any] = {n: change(getattr(self, n)) for n in _FILES if getattr(self, n)}
        return self._replace(**changed, layers=tuple(map(change, self.layers)))

    def for_rank(self, rank: int, cluster_dir: str) -> "VmSpec":
        def filled(text: str) -> str:
            return text.replace(RANK, str(rank)).replace(CLUSTER_DIR, cluster_dir)

        return self._replace(
            user_data_file=filled(self.user_data_file),
            custom_args=tuple(map(filled, self.custom_args)),
            drives=tuple(drive._replace(path=filled(drive.path)) for drive in self.drives),
            mounts=tuple(
                m._replace(host=filled(m.host), guest=filled(m.guest)) for m in self.mounts
            ),
        )


class SavedVm(NamedTuple):
    """One VM of a checkpoint."""

    design: VmSpec
    memory_file: str
    seed: str
    cpus: int
    memory: int
    card_count: int
    nat: str
    accelerator: str
    mac_rank: int
    machine_id: str
    has_agent: bool
    drive_stamps: list[list[int]]
    cpu_features: Sequence[str] = ()

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"design": self.design._asdict()}

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "SavedVm":
        return cls(**value)._replace(design=VmSpec.from_json(value["design"]))

    @property
    def files(self) -> list[str]:
        return [*self.design.files, self.memory_file, *[self.seed] * bool(self.seed)]

    def found_in(self, directory: Path) -> "SavedVm":
        design = self.design.with_files(lambda name: str(directory / name))
        return self._replace(
            design=design._replace(home=str(directory.parent), revision=directory.name),
            memory_file=str(directory / self.memory_file),
            seed=self.seed and str(directory / self.seed),
        )


def is_late(text: str) -> bool:
    return RANK in text or CLUSTER_DIR in text


def checked_mount(mount: Mount) -> Mount:
    try:
        host = os.path.realpath(os.path.expanduser(mount.host))
        os.scandir(host).close()
    except OSError as error:
        raise UsageError(f"cannot mount {mount.host}: {error.strerror}.") from None
    return mount._replace(host=host)
