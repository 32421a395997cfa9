"""What a user asks for when allocating."""

import posixpath
import re
from typing import Literal, NamedTuple, get_args

from msgspec import Struct

from .definition import BUILT_IN, Template, parse_definition
from .errors import UsageError
from .stack.project import Project
from .text import quoted
from .units import parse_size

MAX_CPUS = 255
MAX_MOUNTS = 16
MAX_DISKS = 4
DEFAULT_RESTARTS = 20
SAVING_OPTIONS = ("ckpt_every", "ckpt_margin", "max_restarts")
MAX_APPEND = 1800  # bytes. Linux takes 2047, and vclust has arguments of its own
OnPanic = Literal["", "fail", "reboot", "pause"]
PANIC_ACTIONS: tuple[OnPanic, ...] = get_args(OnPanic)[1:]
_DISK_SIZES = 64, 4 << 20  # MiB
# The guest agent cannot work with these hidden.
_RESERVED = re.compile(r"/|/(bin|dev|etc|proc|run|sys|\.vclust(/.*)?)")


class Mount(NamedTuple):
    host: str
    guest: str
    read_only: bool = False
    tag: str = ""  # a template's name for it


class Disk(NamedTuple):
    """A blank disk for each VM."""

    size: int  # MiB
    path: str


class Use(NamedTuple):
    """Something that a job needs, and that nothing may remove meanwhile."""

    home: str  # a repository, a cache or a checkpoint
    id: str


def parse_mount(text: str) -> Mount:
    """Read `HOST:GUEST[:ro]`. HOST may contain colons."""
    paths, _, mode = text.rpartition(":")
    if mode not in ("ro", "rw"):
        paths = text
    host, colon, guest = paths.rpartition(":/")
    if not colon or not host or ":" in guest:
        raise UsageError(
            f"{quoted(text)} is not a mount.",
            "Write HOST[:GUEST][:ro], where GUEST is an absolute path without colons.",
        )
    return Mount(host, mount_point(guest), mode == "ro")


def parse_disk(text: str) -> Disk:
    size, colon, path = text.partition(":/")
    if not colon:
        raise UsageError(f"{quoted(text)} is not a disk.", "Write SIZE:PATH, as in 10G:/data.")
    if not _DISK_SIZES[0] <= (mebibytes := parse_size(size)) <= _DISK_SIZES[1]:
        raise UsageError(f"a disk can have 64M to 4T, not {quoted(size)}.")
    return Disk(mebibytes, mount_point(path))


def is_reserved(path: str) -> bool:
    return bool(_RESERVED.fullmatch(path))


def mount_point(path: str) -> str:
    path = posixpath.normpath("/" + path.lstrip("/"))
    if is_reserved(path):
        raise UsageError(f"cannot mount over the guest's {path}.", "Choose another, such as /src.")
    return path


def check_mounts(mounts: tuple[Mount, ...], disks: tuple[Disk, ...] = ()) -> None:
    if len(disks) > MAX_DISKS:
        raise UsageError(f"{len(disks)} disks are past the limit of {MAX_DISKS}.")
    if len(mounts) > MAX_MOUNTS:
        raise UsageError(f"{len(mounts)} mounts are past the limit of {MAX_MOUNTS}.")
    targets = [mount.guest for mount in mounts] + [disk.path for disk in disks]
    for target in targets:
        if targets.count(target) > 1:
            raise UsageError(f"two directories are mounted on {quoted(target)}.", "Drop one.")


def check_kernel_arguments(text: str, on_panic: OnPanic) -> None:
    if not text.isascii() or not text.isprintable():
        raise UsageError(f"--append takes one line of ASCII, not {quoted(text)}.")
    if len(text) > MAX_APPEND:
        raise UsageError(f"--append is past the limit of {MAX_APPEND} characters.")
    if on_panic and re.search(r"(^| )panic=", f" {text} ".partition(" -- ")[0]):
        raise UsageError("--on-panic sets the kernel's `panic=`.", "Take that out of --append.")


def check_job_name(name: str) -> None:
    check_name(name, "a valid job name")


def check_name(name: str, what: str) -> None:
    """The rule for what users call a job or a snapshot."""
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}", name):
        raise UsageError(
            f"{quoted(name)} is not {what}.",
            "Use up to 64 letters, digits, '_', '.' and '-', and do not begin with '.' or '-'.",
        )


class ComposeFiles(Struct, frozen=True):
    """The files that stand in place of a definition, and how to read them."""

    paths: tuple[str, ...]
    profiles: tuple[str, ...] = ()
    env_files: tuple[str, ...] = ()
    project_name: str = ""
    exit_code_from: str = ""


class Request(Struct, frozen=True):
    definition: str
    name: str | None = None
    cpus: int = 1
    memory_per_cpu: int | None = None  # MiB
    time_limit: int | None = None  # seconds; 0 asks for none
    backend: str | None = None
    core_set: tuple[int, ...] | None = None
    exclusive: bool = False
    kernel: str | None = None
    mounts: tuple[Mount, ...] = ()
    cold: bool = False
    boot_timeout: float | None = None
    resource_set: str | None = None
    restore: str | None = None  # a checkpoint, which then gives the definition
    scheduler_args: tuple[str, ...] = ()  # from the command line
    directives: tuple[str, ...] = ()  # the same, from a batch script
    stated: tuple[str, ...] = ()  # the fields above that the command line or the script has set
    catalogue: tuple[Template, ...] = tuple(BUILT_IN.values())  # those that the definition names
    uses: tuple[Use, ...] = ()  # held from its submission
    image: str | None = None  # in place of every template's
    disks: tuple[Disk, ...] = ()
    ckpt: str | None = None  # the directory in which a batch job saves itself
    ckpt_every: int | None = None  # seconds
    ckpt_margin: int | None = None  # seconds
    max_restarts: int | None = None
    compose: ComposeFiles | None = None
    stack: Project | None = None  # what those say. Each service is a template of the definition
    built_disk: tuple[tuple[str, ...], int] | None = None  # for `image build`: layers and size
    append: tuple[str, ...] = ()  # for each VM's kernel; one may hold several arguments
    gdb: bool = False
    on_panic: OnPanic = ""
    user_data: str | None = None  # a file, in place of every template's

    def memory(self, template: Template) -> int:
        if self.memory_per_cpu and not template.is_fixed:
            return self.cpus_of(template) * self.memory_per_cpu
        return template.memory

    def cpus_of(self, template: Template) -> int:
        is_chosen = "cpus" in self.stated or self.cpus != 1
        return self.cpus if is_chosen and not template.is_fixed else template.cpus

    @property
    def most_cpus(self) -> int:
        """The CPUs of the largest template."""
        return max(map(self.cpus_of, self.catalogue))

    def templates(self) -> tuple[Template, ...]:
        """The template of each rank. Raise UsageError if the request makes no sense."""
        ranks = parse_definition(self.definition, {t.name: t for t in self.catalogue})
        if self.name is not None:
            check_job_name(self.name)
        if not 1 <= self.cpus <= MAX_CPUS:
            raise UsageError(f"a VM can have 1 to {MAX_CPUS} CPUs, not {self.cpus}.")
        if self.memory_per_cpu == 0:
            raise UsageError("--mem-per-cpu must be above zero.")
        for template in set(ranks):
            if self.memory(template) < template.least_memory:
                raise UsageError(
                    f"a {template.name} VM needs at least {template.least_memory} MiB, not "
                    f"{self.memory(template)}.",
                    "Raise --mem-per-cpu.",
                )
        for_vms = {"mount": self.mounts, "kernel": self.kernel, "image": self.image}
        for_kernels = {"append": self.append, "gdb": self.gdb, "on-panic": self.on_panic}
        for option, value in (for_vms | {"disk": self.disks} | for_kernels).items():
            if value and not any(template.is_vm for template in ranks):
                raise UsageError(
                    f"--{option} needs a VM, and {self.definition} has only host ranks."
                )
        check_mounts(self.mounts, self.disks)
        check_kernel_arguments(" ".join(self.append), self.on_panic)
        self.check_saving(may_inherit=self.restore is not None)
        if self.ckpt and not all(template.is_vm for template in ranks):
            raise UsageError(
                "--ckpt cannot save a host rank.", "A hostfs VM runs the host's programs too."
            )
        return ranks

    @property
    def restarts_allowed(self) -> int:
        return DEFAULT_RESTARTS if self.max_restarts is None else self.max_restarts

    def check_saving(self, may_inherit: bool) -> None:
        """With `may_inherit`, the checkpoint that it restores may yet give it a `ckpt`."""
        for name in SAVING_OPTIONS:
            option, value = name.replace("_", "-"), getattr(self, name)
            if value is not None and self.ckpt is None and not may_inherit:
                raise UsageError(f"--{option} needs --ckpt DIR.")
            if value is not None and value < (name != "max_restarts"):
                raise UsageError(f"--{option} cannot be {value}.")
        if self.ckpt == "":
            raise UsageError("the checkpoint's directory has no name.")
