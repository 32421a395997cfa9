"""Reads the VMs in checkpoints and queued jobs of format 1, which described each by flat fields."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import astuple, replace

from ..model.request import Mount, Use
from .boot.cloud_init import CloudInitBoot, UserData
from .boot.disk import DiskBoot
from .boot.initramfs import InitramfsBoot
from .devices import AgentPort, AnyDevice, Card, Drive, NatCard, RootDisk, Share, ShareKind
from .layout import disk_devices
from .spec import Boot, QemuChoices, SavedVm, Size, VmSpec

FORMAT = 2  # of the records that hold specs


class FlatSpec(Struct):
    name: str
    kernel: str
    initramfs: str
    layers: tuple[str, ...]
    disk_size: int
    image: str
    home: str
    revision: str
    is_cached: bool
    chosen_kernel: str
    runtime: str
    cloud_init: bool
    user_data: str
    user_data_file: str
    instance_id: str
    mounts: tuple[Mount, ...]
    share_kind: ShareKind
    drives: tuple[tuple[str, str, str, str], ...]  # path, cache, mmp, format
    nat: bool
    warm: bool
    boot_timeout: float
    firmware: str
    firmware_variables: str
    custom_args: tuple[str, ...]
    qemu_bin: str
    machine_type: str
    cpu_model: str
    nic_model: str
    disk_model: str
    disk_cache: str
    emulator_cores: int
    bind_vcpus: bool
    # Release 0.1.0 lacks these.
    user_network: bool = False
    host_names: tuple[str, ...] = ()
    account: tuple[str, ...] = ()
    self_mounted: tuple[str, ...] = ()

    def migrated(self, card_count: int = 1, seed: str = "") -> VmSpec:
        """Today's spec. Its host gives the addresses, since spare shares depend on its QEMU."""
        boot = self._boot(seed)
        devices: list[AnyDevice] = [AgentPort()]
        devices += (Card(self.nic_model, network) for network in range(card_count))
        if self.layers:
            nat = NatCard(self.nic_model, "passt" if self.nat else "")
            drives = (
                Drive(self.disk_model, cache, index, path, mmp, kind)
                for index, (path, cache, mmp, kind) in enumerate(self.drives)
            )
            devices += disk_devices(boot, nat, RootDisk(self.disk_model, self.disk_cache), drives)
        return VmSpec(
            self.name,
            boot,
            (*devices, *(Share(mount, self.share_kind) for mount in self.mounts)),
            Size(emulator_cores=self.emulator_cores, bind_vcpus=self.bind_vcpus),
            QemuChoices(self.qemu_bin, self.machine_type, self.cpu_model, self.custom_args),
            Use(self.home, self.revision) if self.home else None,
            self.warm,
            self.boot_timeout,
        ).with_user_network(self.user_network)

    def _boot(self, seed: str) -> Boot:
        if not self.layers:
            return InitramfsBoot(self.kernel, self.initramfs, self.is_cached, self.chosen_kernel)
        disk = DiskBoot(self.layers, self.disk_size, self.image, self.disk_model, self.kernel)
        disk = replace(disk, firmware=self.firmware, firmware_variables=self.firmware_variables)
        if not self.cloud_init:
            return disk
        settings = self.host_names, self.account, self.self_mounted
        return replace(
            CloudInitBoot(*astuple(disk)),
            user_data=UserData(self.user_data, self.user_data_file, *settings),
            instance_id=self.instance_id,
            seed=seed,
            runtime="" if self.is_cached else self.runtime,  # the host makes today's agent
            is_cached=self.is_cached,
        )


class FlatSavedVm(Struct):
    design: FlatSpec
    memory_file: str
    seed: str
    cpus: int
    memory: int
    card_count: int
    nat: Literal["", "passt", "user", "closed"]
    accelerator: str
    mac_rank: int
    machine_id: str
    has_agent: bool
    drive_stamps: tuple[tuple[int, ...], ...]
    cpu_features: tuple[str, ...] = ()

    def migrated(self) -> SavedVm:
        if not 0 < self.card_count < 32:
            raise ValueError("a PCI bus cannot have that many cards")
        spec = self.design.migrated(self.card_count, self.seed).with_mac_of(self.mac_rank)
        spec = spec.with_each(NatCard, lambda card: replace(card, kind=self.nat))
        size = replace(spec.size, cpus=self.cpus, memory=self.memory)
        return SavedVm(
            replace(spec, size=size),
            self.memory_file,
            self.accelerator,
            self.machine_id,
            self.has_agent,
            self.drive_stamps,
            self.cpu_features,
        )
