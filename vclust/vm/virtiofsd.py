"""Which virtiofsd to run, what it can do on this host, and whether it is to serve a VM's shares."""

import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ..config.cache import cached
from ..config.settings import Settings
from ..model.errors import UsageError, VclustError
from ..programs.catalogue import VIRTIOFSD
from ..programs.lookup import find_program
from ..system import spawn
from ..system.debug_log import ignored
from ..system.files import digest, fingerprint
from .devices import Share, ShareKind
from .layout import can_have_late_devices
from .qemu.binary import Qemu
from .spec import VmSpec

_MIGRATING_QEMU = 8, 2
TO_INSTALL = (
    "To save a mount that is in use, install QEMU 8.2 and virtiofsd 1.11, or later ones, "
    "and name them in VCLUST_QEMU and VCLUST_VIRTIOFSD. "
    "Any QEMU can save a VM that has its files in its image, and no mount."
)
# Its sandbox needs all of these. RHEL 8's unshare can only make the user root.
_SANDBOX = ("--mount", "--net", "--pid", "--fork", "--mount-proc")
_MAPPINGS = (("--map-current-user", "--keep-caps"), ("--map-root-user",))


class Virtiofsd(NamedTuple):
    path: str
    options: tuple[str, ...]  # the long ones that it has
    unshare: tuple[str, ...]  # the start of a command in a user namespace, if this host has those

    @property
    def is_rust(self) -> bool:
        return "--shared-dir" in self.options

    def can_migrate(self, qemu: Qemu) -> bool:
        """Whether a VM that it serves can be a clone, and be saved."""
        return "--migration-mode" in self.options and qemu.release >= _MIGRATING_QEMU


def find_virtiofsd(settings: Settings, is_read_only: bool = False) -> Virtiofsd:
    """Raise UsageError, with a clause, if it cannot serve a share of that kind on this host."""
    try:
        path = find_program(settings, VIRTIOFSD)
    except UsageError:
        raise UsageError(f"this host has no {settings.virtiofsd or 'virtiofsd'}") from None
    probe = settings.local("probes") / f"virtiofsd-{digest(path)}.json"
    options = cached(probe, digest(fingerprint(path)), lambda: _options(path), tuple[str, ...])
    found = Virtiofsd(path, options, _unshare())
    if not found.unshare:
        if not found.is_rust or (is_read_only and "--readonly" not in options):
            raise UsageError("a virtiofsd before 1.13 needs user namespaces, which you are denied")
        if not _can_check_names():
            raise UsageError(
                "virtiofsd cannot be confined: you are denied user namespaces, and this host has "
                "Linux before 5.5 or a kernel.yama.ptrace_scope above 1"
            )
    return found


def share_choices(settings: Settings, qemu: Qemu, spec: VmSpec) -> tuple[list[VmSpec], str]:
    """The spec with each kind of share that this host can give it, the best first.

    Also return why virtiofs is not among them, if that is so.
    """
    if not (shares := spec.all(Share)):
        return [spec], ""
    kinds: list[ShareKind] = ["9p"] if qemu.can_share else []
    can_migrate, obstacle = False, ""
    if shares[0].kind != "9p":
        try:
            found = find_virtiofsd(settings, any(it.mount.read_only for it in shares))
        except UsageError as error:
            obstacle = str(error)
        else:
            can_migrate = found.can_migrate(qemu)
            is_best = can_migrate and can_have_late_devices(spec, qemu)
            kinds.insert(0 if is_best else 1, "virtiofs")
    allowed = (kind for kind in kinds if shares[0].kind in ("", kind))
    return [spec.with_share_kind(kind, can_migrate and kind != "9p") for kind in allowed], obstacle


def _options(path: str) -> tuple[str, ...]:
    with spawn.start([path, "--help"], stdout=spawn.PIPE) as child:  # the one in C exits with 1
        words = child.communicate()[0].decode(errors="replace").split()
    return tuple({word for word in words if word.startswith("--")})


@cache
def _unshare() -> tuple[str, ...]:
    for mapping in _MAPPINGS:
        with ignored(VclustError):
            spawn.run(["unshare", *mapping, *_SANDBOX, "true"])
            return ("unshare", *mapping, "--mount")
    return ()


def _can_check_names() -> bool:
    """Whether the node agent can read the daemon's calls, and let them go on."""
    from ..guest.kernel import kernel_version

    with ignored(FileNotFoundError):
        if int(Path("/proc/sys/kernel/yama/ptrace_scope").read_text()) > 1:
            return False
    return kernel_version(os.uname().release) >= (5, 5)
