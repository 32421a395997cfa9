"""Turns templates, as their files have them, into sizes for a backend and designs for hosts."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from msgspec.structs import replace

from ..config.batch import TRUE
from ..config.settings import Settings
from ..config.templates import Templates, Value
from ..images.repository import Images
from ..model.definition import BUILT_IN, Template, parse_parts
from ..model.errors import UsageError
from ..model.request import MAX_CPUS, Mount, Request, check_mounts, mount_point
from ..model.text import printable, quoted
from ..model.units import parse_size
from ..system.directories import user_name
from .spec import CLUSTER_DIR, Drive, VmSpec, checked_mount, is_late

_WITH_DISK = Template("", is_vm=True, memory=1024, least_memory=128, overhead=192)
_DISK_TIMEOUT_FACTOR = 10
_NEED_A_DISK = (
    *("user-data", "instance-id", "cloud-init", "persistent-drives", "nat", "firmware"),
    *("disk-model", "disk-cache"),
)
_AS_THEY_ARE = ("instance-id", "machine-type", "cpu-model", "nic-model", "disk-model", "disk-cache")


class Catalogue:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.images = Images(settings)
        self.templates = Templates(settings.cache_dir, self.images.names)

    def size(self, request: Request) -> Request:
        """The request, with the templates that it names."""
        names = dict.fromkeys(name for name, _ in parse_parts(request.definition))
        found = [self._reading(name) for name in names]
        request = replace(request, catalogue=tuple(reading.template() for reading in found))
        sets = {r.values["resource-set"].value: r for r in found if "resource-set" in r.values}
        if request.resource_set is None and sets.keys() - {"default"}:
            if len(sets) > 1:
                raise UsageError(f"the templates' resource-sets differ: {', '.join(sets)}.")
            ((chosen, reading),) = sets.items()
            with reading.blaming("resource-set"):
                if not self._settings.batch.spank_plugin or request.backend == "local":
                    raise UsageError("any but `default` needs a site with vclust's Slurm plugin.")
            request = replace(request, resource_set=chosen)
        return request

    def designs(self, request: Request) -> dict[str, VmSpec]:
        """What vclust makes itself, tiny and the runtime, is still to be filled in."""
        vms = (template for template in request.catalogue if template.is_vm)
        return {t.name: self._reading(t.name).design(request, request.cpus_of(t)) for t in vms}

    def problems(self, name: str) -> list[str]:
        """What would keep it from being used on any backend."""
        try:
            reading = self._reading(name)
            if reading.template().is_vm:
                reading.design(Request(name), MAX_CPUS)
        except UsageError as error:
            return str(error).split("\n")
        return []

    def _reading(self, name: str) -> "_Reading":
        return _Reading(self._settings, self.images, name, self.templates.resolve(name))


class _Reading:
    def __init__(
        self, settings: Settings, images: Images, name: str, values: dict[str, Value]
    ) -> None:
        self._settings = settings
        self._name = name
        self.values = values
        problems = [self._blame(key, v.problem) for key, v in values.items() if v.problem]
        if problems:
            raise UsageError("\n".join(problems[:20]))
        self._refuse(["remote-display"], "vclust opens no display. Use `vclust console`, or ssh.")
        if self._is_on("placeholder"):
            self._refuse(["placeholder"], "this template is only to be inherited from.")
        if "image" not in values and name != "host":
            raise UsageError(f"the template {name} has no `image`, and inherits none.")
        with self.blaming("image"):
            self._revision = images.for_template(self._get("image")) if name != "host" else None
        self._has_disk = bool(self._revision and self._revision.layers)

    def template(self) -> Template:
        if self._name == "host":
            return BUILT_IN["host"]
        base = _WITH_DISK if self._has_disk else BUILT_IN["tiny"]
        with self.blaming("cpus"):
            if not 1 <= (cpus := int(self._get("cpus", "1"))) <= MAX_CPUS:
                raise UsageError(f"a VM can have 1 to {MAX_CPUS} CPUs.")
        with self.blaming("memory"):
            if (memory := parse_size(self._get("memory", str(base.memory)))) < base.least_memory:
                raise UsageError(f"a VM needs at least {base.least_memory} MiB.")
        return base._replace(
            name=self._name, cpus=cpus, memory=memory, full_node=self._is_on("full-node")
        )

    def design(self, request: Request, cpus: int) -> VmSpec:
        seconds = self._settings.boot_timeout * (_DISK_TIMEOUT_FACTOR if self._has_disk else 1)
        plain = {key.replace("-", "_"): self._get(key) for key in _AS_THEY_ARE if self._get(key)}
        design = VmSpec(self._name, boot_timeout=request.boot_timeout or seconds, **plain)
        design = self._with_boot(design, request)
        with self.blaming("custom-args"):
            design = design._replace(custom_args=tuple(map(_expand, self._get("custom-args", ()))))
        with self.blaming("emulator-cores"):
            spare = int(self._get("emulator-cores", "0"))
            if spare >= cpus and not self._is_on("full-node"):
                raise UsageError(
                    f"that leaves none of the VM's {cpus} CPUs.", "Raise -c or `cpus`."
                )
        program = self._get("qemu-bin", "")
        design = design._replace(
            qemu_bin=self._file("qemu-bin") if re.search("[/%]", program) else program,
            emulator_cores=spare,
            bind_vcpus=self._is_on("bind-vcpus"),
        )
        design = self._with_mounts(design, request)
        if self._has_disk:
            design = self._with_disk(design)
        else:
            self._refuse([key for key in _NEED_A_DISK if self._get(key) != "no"])
            if not design.nic_model.startswith("virtio-net"):
                self._refuse(["nic-model"])
        return self._with_warmth(design, request)

    @contextmanager
    def blaming(self, key: str) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            if key not in self.values or not self.values[key].file:
                raise
            raise UsageError(self._blame(key, str(error))) from None

    def _with_boot(self, design: VmSpec, request: Request) -> VmSpec:
        kernel = os.path.abspath(os.path.expanduser(request.kernel)) if request.kernel else ""
        kernel = kernel or self._file("kernel")
        if not (revision := self._revision):
            return design._replace(is_cached=True, chosen_kernel=kernel)
        if kernel and not revision.layers:
            raise UsageError(f"the image {revision.name} has its drivers for its own kernel only.")
        return design._replace(
            kernel=kernel or revision.kernel,
            initramfs=revision.initramfs,
            layers=revision.layers,
            disk_size=revision.size,
            image=revision.name,
            home=str(revision.repository),
            revision=revision.id,
        )

    def _with_mounts(self, design: VmSpec, request: Request) -> VmSpec:
        mounts, kinds = [], set()
        with self.blaming("mount-points"):
            for tag, given in self._get("mount-points", {}).items():
                fields = {"path": given} if isinstance(given, str) else given
                host = self._path("mount-points", fields["path"])
                guest = _expand(fields.get("guest-path", host))
                if not guest.startswith("/"):
                    raise UsageError(f"{tag}: guest-path must be absolute.")
                mount = Mount(host, mount_point(guest), fields.get("readonly") in TRUE, tag)
                mounts.append(mount if is_late(host) else checked_mount(mount))
                kinds |= {fields["type"]} if "type" in fields else set()
            if len(kinds) > 1 or ("virtio-fs" in kinds and not self._has_disk):
                raise UsageError("a VM's mounts have one `type`, and tiny has only virtio-9p.")
        mounts += map(checked_mount, request.mounts)
        check_mounts(tuple(mounts))
        kind = {"virtio-9p": "9p", "virtio-fs": "virtiofs"}.get(min(kinds, default=""), "")
        return design._replace(mounts=tuple(mounts), share_kind=kind if self._has_disk else "9p")

    def _with_disk(self, design: VmSpec) -> VmSpec:
        from .boot.user_data import normalised, read_user_data, with_user_data

        firmware = self._get("firmware", "bios")
        design = design._replace(
            is_cached=True,
            cloud_init=self._is_on("cloud-init", True),
            nat=self._settings.nat and (self._is_on("nat", True) or self._get("nat") == "user"),
            user_network=self._get("nat") == "user",
            firmware="uefi" * (firmware == "uefi"),
        )
        if firmware not in ("bios", "uefi"):
            design = design._replace(firmware=self._file("firmware"))
        if not design.cloud_init:
            self._refuse(["user-data", "instance-id", "mount-points"], "it needs cloud-init.")
            if design.mounts:
                raise UsageError(f"--mount needs cloud-init, which {self._name} says it lacks.")
        with self.blaming("user-data"):
            given = self._get("user-data", "")
            if "\n" in given or given.startswith("#"):
                design = with_user_data(design, normalised(given.encode(), "it"))
            elif given and is_late(path := self._path("user-data", given)):
                design = design._replace(user_data_file=path)
            elif given:
                design = with_user_data(design, read_user_data(path))
        with self.blaming("persistent-drives"):
            drives = tuple(map(self._drive, self._get("persistent-drives", ())))
        return design._replace(drives=drives)

    def _drive(self, given: str | dict[str, Any]) -> Drive:
        path, fields = (given, None) if isinstance(given, str) else min(given.items())
        fields = {"cache": "writeback", "mmp": "yes", "format": ""} | (fields or {})
        mmp = "cluster" if fields["mmp"] == "cluster" else "yes" if fields["mmp"] in TRUE else "no"
        return Drive(self._path("persistent-drives", path), fields["cache"], mmp, fields["format"])

    def _with_warmth(self, design: VmSpec, request: Request) -> VmSpec:
        obstacles = {
            "persistent-drives": design.drives,
            "`cloud-init: false`": not design.cloud_init,
            "virtio-fs": design.share_kind == "virtiofs",
            "values that differ between VMs": design.user_data_file
            or any(map(is_late, design.custom_args)),
        }
        obstacle = next((name for name, is_there in obstacles.items() if is_there), None)
        if obstacle and self._is_on("warm") and not request.cold:
            self._refuse(["warm"], f"one snapshot cannot serve VMs with {obstacle}.")
        is_wanted = self._is_on("warm", not self._has_disk) and not request.cold
        return design._replace(warm=is_wanted and not obstacle)

    def _get(self, key: str, default: Any = None) -> Any:
        return self.values[key].value if key in self.values else default

    def _is_on(self, key: str, default: bool = False) -> bool:
        return self._get(key) in TRUE if key in self.values else default

    def _path(self, key: str, text: str) -> str:
        """A relative one starts beside the file that has it."""
        path = os.path.expanduser(_expand(text))
        if path.startswith(CLUSTER_DIR):
            return path
        return os.path.join(os.path.dirname(self.values[key].file), path)

    def _file(self, key: str) -> str:
        with self.blaming(key):
            path = self._path(key, self._get(key)) if key in self.values else ""
            if is_late(path):
                raise UsageError("it must be the same for all VMs and jobs.")
        return path

    def _refuse(self, keys: list[str], cause: str = "tiny cannot have it.") -> None:
        if found := [self._blame(key, cause) for key in keys if key in self.values]:
            raise UsageError("\n".join(found))

    def _blame(self, key: str, cause: str) -> str:
        value = self.values[key]
        return f"{value.place}: {value.template}: {printable(key[:80])}: {cause}"


def _expand(text: str) -> str:
    def value(found: re.Match[str]) -> str:
        name = found[1]
        if name.startswith("env:") and name[4:] not in os.environ:
            raise UsageError(f"it uses the variable {quoted(name[4:])}, which is not set.")
        if name.startswith("env:"):
            return os.environ[name[4:]]
        if name not in ("user", "homedir") and not is_late(found[0]):
            raise UsageError(
                f"{quoted(found[0])} is unknown.",
                "Choose from: %{user}, %{homedir}, %{env:NAME}, %{vm_rank}, %{clusterdir}.",
            )
        return {"user": user_name(), "homedir": os.path.expanduser("~")}.get(name, found[0])

    return re.sub(r"%\{([^}]*)\}", value, text)
