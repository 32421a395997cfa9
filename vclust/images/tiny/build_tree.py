"""A directory in which Linux was built: the source itself, or what `make O=` names."""

import mmap
import os
import re
from collections.abc import Iterable
from pathlib import Path

from ...model.errors import UsageError, VclustError, os_errors_as
from ...model.report import Reporter
from ...system import spawn
from ...system.debug_log import debug

BZIMAGE = "arch/x86/boot/bzImage"
_FOR_ANY_VM = ("X86_64", "SERIAL_8250_CONSOLE")
_FOR_TINY = (
    *("BLK_DEV_INITRD", "BINFMT_ELF", "BINFMT_SCRIPT", "DEVTMPFS", "PROC_FS", "SYSFS"),
    *("MULTIUSER", "FUTEX", "INET"),
)
_TINY_DRIVERS = ("VIRTIO_PCI", "VIRTIO_CONSOLE", "VIRTIO_NET")  # each module has its option's name
_FOR_MODULES = ("VIRTIO_BLK", "EXT4_FS")  # the guest has them on a disk
_SIGNATURE = b"~Module signature appended~\n"


def parse_config(text: str) -> dict[str, str]:
    """The options that a .config builds in (`y`) or as modules (`m`), without their prefix."""
    return dict(re.findall(r"^CONFIG_(\w+)=([ym])$", text, re.MULTILINE))


def parse_module_list(text: str) -> list[str]:
    """The files that modules.order lists. From Linux 6.2 on it names their objects."""
    found = re.findall(r"^([\w+,.-]+(?:/[\w+,.-]+)*)\.k?o$", text, re.MULTILINE | re.ASCII)
    return [f"{it}.ko" for it in dict.fromkeys(found) if ".." not in it.split("/")]


class BuildTree:
    def __init__(self, path: Path) -> None:
        self.path = path
        # The first is what the last build has used; .config may have been edited since.
        configs = (path / "include/config/auto.conf", path / ".config")
        with os_errors_as(UsageError, f"cannot read the kernel's tree {path}"):
            if not (config := next(filter(Path.is_file, configs), None)):
                raise UsageError(
                    f"{path} is not a kernel's build tree, as it has no .config.",
                    "Give the directory in which you ran make, or the one that O= names.",
                )
            self._config = parse_config(config.read_text(errors="replace"))
            self.image = self._find_image()
        self.require(_FOR_ANY_VM)

    def require(self, built_in: Iterable[str], drivers: Iterable[str] = ()) -> None:
        """Refuse a kernel without those options. The `drivers` may be modules."""
        lacking = [it for it in built_in if self._config.get(it) != "y"]
        lacking += [it for it in drivers if it not in self._config]
        if lacking:
            raise UsageError(
                f"the kernel in {self.path} needs {', '.join(f'CONFIG_{it}=y' for it in lacking)}.",
                "Set that, and build it again. `make defconfig kvm_guest.config` has all it needs.",
            )

    def modules_for_tiny(self, reporter: Reporter) -> list[Path]:
        """The modules that have been built. Refuse a kernel that tiny cannot run on."""
        self.require(_FOR_TINY, _TINY_DRIVERS)
        modules = self._modules() if "MODULES" in self._config else []
        names = {path.stem for path in modules}
        for option in _TINY_DRIVERS:
            if self._config[option] == "m" and option.lower() not in names:
                raise UsageError(
                    f"the module {option.lower()} has not been built in {self.path}.",
                    "Run `make modules` there.",
                )
        if modules and (lacking := [it for it in _FOR_MODULES if it not in self._config]):
            options = " and ".join(f"CONFIG_{it}" for it in lacking)
            reporter.notice(f"modprobe will find no modules, as the kernel lacks {options}")
        return modules

    def install(self, modules: list[Path], release: str, place: Path) -> None:
        """Lay the modules out as `make modules_install INSTALL_MOD_STRIP=1` would."""
        place.mkdir(parents=True)
        names = [Path("kernel", path.relative_to(self.path)) for path in modules]
        for module, name in zip(modules, names, strict=True):
            (place / name).parent.mkdir(parents=True, exist_ok=True)
            _copy_stripped(module, place / name)
            self._check_release(module, (place / name).read_bytes(), release)
        (place / "modules.order").write_text("".join(f"{name}\n" for name in names))
        for name in self.path.glob("modules.builtin*"):
            (place / name.name).symlink_to(name)

    def _find_image(self) -> Path:
        """bzImage, which has no debug information to copy, unless `make vmlinux` has left it."""
        packed, plain = self.path / BZIMAGE, self.path / "vmlinux"
        if packed.exists() and not (plain.exists() and _is_left_behind(packed, plain)):
            return packed
        if plain.exists() and "PVH" in self._config:
            return plain
        if packed.exists():
            raise UsageError(f"{packed} is older than its vmlinux.", "Run `make bzImage` there.")
        raise UsageError(f"the kernel in {self.path} has not been built.", "Run `make` there.")

    def _modules(self) -> list[Path]:
        if (order := self.path / "modules.order").exists():
            listed = parse_module_list(order.read_text(errors="replace"))
            return [path for name in listed if (path := self.path / name).exists()]
        # `make DIRECTORY/NAME.ko` removes that list. An installed copy has no object beside it.
        builtin = self.path / "modules.builtin"
        stale = set(
            parse_module_list(builtin.read_text(errors="replace")) if builtin.exists() else ()
        )
        found = (
            Path(parent, name)
            for parent, _, names in os.walk(self.path)
            for name in names
            if name.endswith(".ko") and f"{name.removesuffix('.ko')}.o" in names
        )
        return sorted(it for it in found if f"kernel/{it.relative_to(self.path)}" not in stale)

    def _check_release(self, module: Path, content: bytes, release: str) -> None:
        found = re.search(rb"vermagic=([!-~]+) ", content)
        if found and found[1].decode() != release and "MODVERSIONS" not in self._config:
            raise UsageError(
                f"{module} was built for Linux {found[1].decode()}, and the kernel is {release}.",
                f"Run `make` in {self.path}.",
            )


def _is_left_behind(packed: Path, plain: Path) -> bool:
    """Whether a bzImage is of an earlier build than a vmlinux. Copying a tree changes the times."""
    from . import bzimage

    if plain.stat().st_mtime_ns <= packed.stat().st_mtime_ns or not plain.stat().st_size:
        return False
    with packed.open("rb") as file:
        _, _, build = bzimage.version(file.read(1 << 17)).partition(b" #")
    with plain.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as image:
        return image.find(b"#" + build) < 0


def _copy_stripped(module: Path, target: Path) -> None:
    """Debug information is most of a module. Stripping a signed one would drop its signature."""
    content = module.read_bytes()
    if b".debug_info\0" in content and not content.endswith(_SIGNATURE):
        try:
            spawn.run(["strip", "--strip-debug", "-o", str(target), str(module)])
            return
        except VclustError as error:
            debug("%s stays whole: %s", module, error)
    target.write_bytes(content)
