"""Checks one template, and chooses its boot method and its devices."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import asdict, replace

from ...config.settings import Settings
from ...config.templates import Value
from ...images.repository import Images, Revision
from ...model.definition import BUILT_IN, HOSTFS, Template
from ...model.errors import UsageError
from ...model.report import blamed_on
from ...model.request import MAX_CPUS, Mount, Request, check_mounts, mount_point
from ...model.stack.wiring import has_own_networks
from ...model.units import parse_size
from ..boot.cloud_init import CloudInitBoot, UserData
from ..boot.container import ContainerBoot
from ..boot.disk import DiskBoot
from ..boot.hostfs import HostfsBoot, hostfs_mounts
from ..boot.initramfs import InitramfsBoot
from ..boot.user_data import normalised, parse_user_data, read_user_data
from ..debugging import Debugging
from ..devices import (
    AgentPort,
    AnyDevice,
    BlankDisk,
    Card,
    Controller,
    Drive,
    ModulesDisk,
    NatCard,
    RootDisk,
    Share,
    ShareKind,
    SpareRoot,
    Video,
)
from ..layout import disk_devices
from ..spec import Boot, Display, QemuChoices, Size, VmSpec, checked_mount, is_late
from .values import TemplateValues, expand

_WITH_DISK = Template("", is_vm=True, memory=1024, least_memory=128, overhead=192)
# Both have passt beside QEMU. A container has tiny's memory, so as to share its warm image.
_HOSTFS = _WITH_DISK._replace(overhead=128)
_CONTAINER = BUILT_IN["tiny"]._replace(overhead=128)
_DISK_TIMEOUT_FACTOR = 10
_NEED_A_DISK = (
    *("user-data", "instance-id", "cloud-init", "persistent-drives", "firmware"),
    *("disk-model", "disk-cache"),
)
_SHARE_KINDS: dict[str, ShareKind] = {"virtio-9p": "9p", "virtio-fs": "virtiofs"}
# pcocc knows only `spice`. Its viewer, remote-viewer, speaks VNC too.
_DISPLAYS: dict[str, Display] = {"": "", "vnc": "vnc", "spice": "vnc", "none": "none"}


class TemplateReader(TemplateValues):
    """One template, as a size and as a spec."""

    def __init__(
        self, settings: Settings, images: Images, name: str, values: dict[str, Value]
    ) -> None:
        super().__init__(values)
        self._settings = settings
        self._name = name
        if self._is_on("placeholder"):
            self._refuse(["placeholder"], "this template is only to be inherited from.")
        if "image" not in values and name != "host":
            raise UsageError(f"the template {name} has no `image`, and inherits none.")
        with self.blaming("image"):
            image = expand(self._get("image", ""))
            self._revision = images.for_template(image) if name != "host" else None
        self._images = images
        self._container = self._revision and self._revision.container
        self._has_disk = bool(self._revision and self._revision.layers and not self._container)
        self._is_hostfs = not self._revision and image == HOSTFS

    def template(self) -> Template:
        if self._name == "host":
            return BUILT_IN["host"]
        base = _WITH_DISK if self._has_disk else BUILT_IN["tiny"]
        base = _CONTAINER if self._container else _HOSTFS if self._is_hostfs else base
        with self.blaming("cpus"):
            if not 1 <= (cpus := int(self._get("cpus", "1"))) <= MAX_CPUS:
                raise UsageError(f"a VM can have 1 to {MAX_CPUS} CPUs.")
        with self.blaming("memory"):
            if (memory := parse_size(self._get("memory", str(base.memory)))) < base.least_memory:
                raise UsageError(f"a VM needs at least {base.least_memory} MiB.")
        base = base._replace(name=self._name, cpus=cpus, memory=memory)
        networks = tuple(self._get("networks", ()))
        return base._replace(full_node=self._is_on("full-node"), networks=networks)

    def spec(self, request: Request, cpus: int) -> VmSpec:
        revision, nic_model = self._revision, self._get("nic-model", "virtio-net")
        kernel = os.path.abspath(os.path.expanduser(request.kernel)) if request.kernel else ""
        kernel = kernel or self._file("kernel")
        qemu, size, shares = self._qemu(), self._size(cpus), self._shares(request)
        seconds = self._settings.boot_timeout
        devices: list[AnyDevice] = [AgentPort()]
        devices += (Card(nic_model, it) for it in range(len(self._get("networks", ())) or 1))
        tiny, display = None, _DISPLAYS[self._get("remote-display", "")]
        if revision and self._has_disk:
            boot: Boot = self._disk_boot(revision, kernel, shares, request)
            devices += (*self._disk_devices(boot, nic_model), Video())
            seconds *= _DISK_TIMEOUT_FACTOR
        else:
            tiny = self._tiny(kernel, request)
            boot = self._initramfs_boot(tiny, kernel, nic_model)
            devices += self._spare_devices(nic_model) if not tiny or tiny.modules else ()
            devices += [Video()] if display == "vnc" else []
        if display == "vnc":  # with a mouse, the guest's pointer would drift from the viewer's
            devices.append(Controller("virtio-tablet-pci"))
        disks = (BlankDisk("virtio", "unsafe", *pair) for pair in enumerate(request.disks))
        source, kernel_source = (it.use if it else None for it in (revision, tiny))
        spec = VmSpec(self._name, boot, (*devices, *shares, *disks), size, qemu, source)
        debugging = Debugging(request.on_panic, " ".join(request.append), request.gdb)
        spec = replace(spec, kernel_source=kernel_source, debugging=debugging)
        spec = replace(spec, insists_on_warm=self._is_on("warm"), display=display)
        is_warm = not request.cold and self._is_warm(spec)
        return replace(spec, warm=is_warm, boot_timeout=request.boot_timeout or seconds)

    def _qemu(self) -> QemuChoices:
        with self.blaming("custom-args"):
            custom_args = tuple(map(expand, self._get("custom-args", ())))
        if re.search("[/%]", program := self._get("qemu-bin", "")):
            program = self._file("qemu-bin")
        machine, cpu_model = self._get("machine-type", ""), self._get("cpu-model", "")
        return QemuChoices(program, machine, cpu_model, custom_args)

    def _size(self, cpus: int) -> Size:
        with self.blaming("emulator-cores"):
            spare = int(self._get("emulator-cores", "0"))
            if spare >= cpus and not self._is_on("full-node"):
                raise UsageError(
                    f"that leaves none of the VM's {cpus} CPUs.", "Raise -c or `cpus`."
                )
        is_bound, is_unbound = self._is_on("bind-vcpus"), not self._is_on("bind-vcpus", True)
        return Size(emulator_cores=spare, bind_vcpus=is_bound, is_unbound=is_unbound)

    def _shares(self, request: Request) -> list[Share]:
        mounts, kinds = [], set()
        with self.blaming("mount-points"):
            for tag, given in self._get("mount-points", {}).items():
                fields = {"path": given} if isinstance(given, str) else given
                host = self._path("mount-points", fields["path"])
                guest = expand(fields.get("guest-path", host))
                if not guest.startswith("/"):
                    raise UsageError(f"{tag}: guest-path must be absolute.")
                mount = Mount(host, mount_point(guest), fields.get("readonly") == "yes", tag)
                mounts.append(mount if is_late(host) else checked_mount(mount))
                kinds |= {fields["type"]} if "type" in fields else set()
            if len(kinds) > 1:
                raise UsageError("a VM's mounts have one `type`.")
        mounts += map(checked_mount, request.mounts)
        check_mounts(tuple(mounts), request.disks)
        if self._is_hostfs:
            mounts += hostfs_mounts(
                [*(it.guest for it in mounts), *(d.path for d in request.disks)]
            )
        kind = _SHARE_KINDS.get(min(kinds, default=""), "")
        return [Share(mount, kind) for mount in mounts]

    def _tiny(self, kernel: str, request: Request) -> Revision | None:
        """The imported tiny that it boots, or None for the one that vclust makes."""
        if self._container or self._is_hostfs:
            found = None if kernel else self._images.for_template("tiny")
            return found if found and found.modules else None
        if (found := self._revision) and kernel:
            raise UsageError(f"the image {found.name} has its drivers for its own kernel only.")
        if found and not found.modules and (request.disks or has_own_networks(request)):
            feature = "--disk" if request.disks else "`networks`"
            raise UsageError(f"{found.name} is too old for {feature}.", "Export tiny again.")
        return found

    def _initramfs_boot(self, tiny: Revision | None, kernel: str, nic_model: str) -> InitramfsBoot:
        kind = "a container" if self._container else HOSTFS if self._is_hostfs else "tiny"
        lacking = [*_NEED_A_DISK, "nat"] if kind == "tiny" else [*_NEED_A_DISK]
        lacking += [] if nic_model.startswith("virtio-net") else ["nic-model"]
        self._refuse([key for key in lacking if self._get(key) != "no"], f"{kind} cannot have it.")
        plain = InitramfsBoot(is_cached=True, chosen_kernel=kernel)
        if tiny:
            plain = InitramfsBoot(tiny.kernel, tiny.initramfs, modules=tiny.modules)
        if (revision := self._revision) and self._container:
            config, layers = self._container, revision.layers
            return ContainerBoot(**asdict(plain), layers=layers, image=revision.name, config=config)
        if self._is_hostfs:
            return HostfsBoot(**asdict(plain), home=os.path.realpath(os.path.expanduser("~")))
        return plain

    def _spare_devices(self, nic_model: str) -> list[AnyDevice]:
        """tiny has all that a container or hostfs needs, so that they share its warm image."""
        if not self._container and not self._is_hostfs:
            return [
                NatCard(nic_model, kind="unplugged"),
                SpareRoot("virtio", "unsafe"),
                ModulesDisk(),
            ]
        root = SpareRoot("virtio", "unsafe", "layers" if self._container else "scratch")
        return [self._nat_card(nic_model), root, ModulesDisk()]

    def _nat_card(self, nic_model: str) -> NatCard:
        if self._settings.nat and self._get("nat") == "user":
            return NatCard(nic_model, "user")
        return NatCard(
            nic_model, "passt" if self._settings.nat and self._is_on("nat", True) else ""
        )

    def _disk_boot(
        self, revision: Revision, kernel: str, shares: list[Share], request: Request
    ) -> DiskBoot:
        firmware = {"bios": "", "uefi": "uefi"}.get(self._get("firmware", "bios"))
        firmware = self._file("firmware") if firmware is None else firmware
        model = self._get("disk-model", "virtio")
        if request.append and not kernel:
            raise UsageError(
                f"--append cannot reach the kernel of {self._name}, which its disk's boot loader "
                "starts.",
                "Give a kernel with --kernel, or change the arguments in the image.",
            )
        kernel = self._built_kernel(kernel, model) if os.path.isdir(kernel) else kernel
        disk = revision.layers, revision.size, revision.name, model, kernel, firmware
        if not self._is_on("cloud-init", True):
            self._refuse(["user-data", "instance-id", "mount-points"], "it needs cloud-init.")
            if shares or request.disks:
                option = "--mount" if shares else "--disk"
                raise UsageError(f"{option} needs cloud-init, which {self._name} says it lacks.")
            return DiskBoot(*disk)
        mounts = [share.mount for share in shares]
        if request.user_data is not None:
            with blamed_on("--user-data"):
                user_data = read_user_data(os.path.expanduser(request.user_data), mounts)
        else:
            with self.blaming("user-data"):
                user_data = self._user_data(mounts)
        return CloudInitBoot(*disk, user_data=user_data, instance_id=self._get("instance-id", ""))

    def _built_kernel(self, directory: str, disk_model: str) -> str:
        """The kernel in a build tree. Without an initrd it must find its disk by itself."""
        from ...images.tiny.build_tree import BuildTree

        tree = BuildTree(Path(directory))
        if disk_model == "virtio" and "-initrd" not in self._get("custom-args", ()):
            tree.require(("VIRTIO_PCI", "VIRTIO_BLK"))
        return str(tree.image)

    def _user_data(self, mounts: list[Mount]) -> UserData:
        if not (given := self._get("user-data", "")):
            return UserData()
        if "\n" in given or given.startswith("#"):
            return parse_user_data(normalised(given.encode(), "it"), mounts)
        path = self._path("user-data", given)
        return UserData(file=path) if is_late(path) else read_user_data(path, mounts)

    def _disk_devices(self, boot: Boot, nic_model: str) -> Iterator[AnyDevice]:
        root = RootDisk(self._get("disk-model", "virtio"), self._get("disk-cache", "unsafe"))
        drives = []
        with self.blaming("persistent-drives"):
            for index, given in enumerate(self._get("persistent-drives", ())):
                path, fields = (given, None) if isinstance(given, str) else min(given.items())
                path = self._path("persistent-drives", path)
                fields = {"cache": "writeback", "mmp": "yes", "format": ""} | (fields or {})
                cache, mmp, kind = fields["cache"], fields["mmp"], fields["format"]
                drives.append(Drive(root.model, cache, index, path, mmp, kind))
        return disk_devices(boot, self._nat_card(nic_model), root, drives)

    def _is_warm(self, spec: VmSpec) -> bool:
        obstacles = {
            "persistent-drives": spec.all(Drive),
            "`cloud-init: false`": self._has_disk and not self._is_on("cloud-init", True),
            "values that differ between VMs": spec.user_data.file
            or any(map(is_late, spec.qemu.custom_args)),
        }
        obstacle = next((name for name, is_there in obstacles.items() if is_there), None)
        if obstacle and self._is_on("warm"):
            self._refuse(["warm"], f"one warm image cannot serve VMs with {obstacle}.")
        return self._is_on("warm", not self._has_disk) and not obstacle
