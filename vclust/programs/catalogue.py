"""Each program that `doctor --fix` can fetch, with its packages."""

from typing import NamedTuple

FIX = "Run `vclust doctor --fix`, which fetches it without root."


class Program(NamedTuple):
    title: str
    purpose: str
    names: tuple[str, ...]  # what to look for. The first is also its name once it is fetched
    debs: tuple[str, ...]  # the first that the distribution has is taken
    rpms: tuple[str, ...]
    probe: tuple[str, ...] = ()  # arguments that make it say what it is
    answer: str = ""  # a pattern for what it then says. Any groups are its release
    oldest: tuple[int, ...] = ()
    setting: str = ""
    files: tuple[str, ...] = ()  # patterns for what else it needs from packages, but for libraries
    is_on_nodes: bool = False  # it is needed where VMs run
    is_on_login: bool = False  # it is needed where jobs are submitted
    is_beside_qemu: bool = False
    otherwise: str = "Ask an admin to install it."  # if no package has it

    @property
    def name(self) -> str:
        return self.names[0]


# Where QEMU's packages have its firmware, and its modules.
QEMU_DATA = tuple(
    f"usr/share/{name}" for name in ("qemu", "qemu-kvm", "seabios", "seavgabios", "ipxe/qemu")
)
QEMU_MODULES = ("usr/lib/x86_64-linux-gnu/qemu", "usr/lib64/qemu-kvm", "usr/lib64/qemu")

QEMU = Program(
    "QEMU",
    "VMs",
    ("qemu-system-x86_64", "qemu-kvm"),
    debs=("qemu-system-x86",),
    rpms=("qemu-system-x86-core", "qemu-kvm-core"),
    probe=("-version",),
    answer=r"QEMU emulator version (\d+)",
    oldest=(6,),
    setting="qemu",
    files=(*(f"{it}/*" for it in (*QEMU_DATA, *QEMU_MODULES)), "usr/*/ipxe/*.rom"),
    is_on_nodes=True,
)
QEMU_IMG = Program(
    "qemu-img",
    "disk images",
    ("qemu-img",),
    debs=("qemu-utils",),
    rpms=("qemu-img",),
    probe=("--version",),
    answer="qemu-img version",
    is_on_nodes=True,
    is_on_login=True,
    is_beside_qemu=True,
)
ETCD = Program(
    "etcd",
    "all jobs",
    ("etcd",),
    debs=("etcd-server",),
    rpms=("etcd",),
    probe=("--version",),
    answer=r"etcd Version: (\d+)\.(\d+)",
    oldest=(3, 4),
    setting="etcd",
    is_on_nodes=True,
    otherwise="Take the file `etcd` from a release archive at https://github.com/etcd-io/etcd, "
    "and put it on your PATH, or give its path as `etcd` in config.yaml.",
)
BUSYBOX = Program(
    "busybox",
    "tiny, containers and hostfs",
    ("busybox",),
    debs=("busybox-static",),
    rpms=("busybox",),
    probe=("--help",),
    answer="BusyBox v",
    setting="busybox",
    is_on_login=True,
    otherwise="The RHEL family has it in EPEL, which an admin can enable. Or take a static one "
    "from https://busybox.net, and give its path as `busybox` in config.yaml.",
)
VIRTIOFSD = Program(
    "virtiofsd",
    "mounts through virtiofs",
    ("virtiofsd", "/usr/lib/qemu/virtiofsd"),
    debs=("virtiofsd", "qemu-system-common"),
    rpms=("virtiofsd", "qemu-kvm-common"),
    probe=("--help",),
    answer="--fd",
    setting="virtiofsd",
    is_on_nodes=True,
    is_beside_qemu=True,
)
PASST = Program(
    "passt",
    "NAT",
    ("passt",),
    debs=("passt",),
    rpms=("passt",),
    probe=("--help",),
    answer="--fd",
    is_on_nodes=True,
)
SKOPEO = Program(
    "skopeo",
    "docker://",
    ("skopeo",),
    debs=("skopeo",),
    rpms=("skopeo",),
    probe=("--version",),
    answer="skopeo version",
    is_on_login=True,
    otherwise="It is also in conda-forge.",
)
DEPMOD = Program(
    "depmod",
    "a guest's own modprobe",
    ("depmod", "/sbin/depmod"),
    debs=("kmod",),
    rpms=("kmod",),
    probe=("--version",),
    answer="kmod version",
    files=("*bin/kmod",),
    is_on_login=True,
)
SSH = Program(
    "ssh",
    "vclust ssh",
    ("ssh",),
    debs=("openssh-client",),
    rpms=("openssh-clients",),
    probe=("-V",),
    answer="OpenSSH",
    is_on_login=True,
)
SCP = SSH._replace(title="scp", purpose="vclust scp", names=("scp",), probe=(), answer="usage: scp")
# Not a program, but files. Those are distributions' builds that need no SMM, with their variables.
UEFI_BUILDS = (
    ("OVMF/OVMF_CODE_4M.fd", "OVMF_VARS_4M.fd"),
    ("OVMF/OVMF_CODE.fd", "OVMF_VARS.fd"),
    ("edk2/ovmf/OVMF_CODE.fd", "OVMF_VARS.fd"),
    ("edk2/ovmf/OVMF_CODE.cc.fd", "OVMF_VARS.fd"),  # RHEL 8
    ("edk2/x64/OVMF_CODE.4m.fd", "OVMF_VARS.4m.fd"),
    ("qemu/edk2-x86_64-code.fd", "edk2-i386-vars.fd"),
)
OVMF = Program(
    "OVMF",
    "UEFI",
    ("ovmf",),
    debs=("ovmf",),
    rpms=("edk2-ovmf",),
    files=tuple(f"usr/share/*{name}" for build in UEFI_BUILDS for name in build),
    is_on_nodes=True,
)

PROGRAMS = (QEMU, QEMU_IMG, ETCD, BUSYBOX, VIRTIOFSD, PASST, SKOPEO, DEPMOD, SSH, SCP, OVMF)
