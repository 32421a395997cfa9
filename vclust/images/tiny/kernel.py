"""The kernel of the tiny image, with its modules."""

import mmap
import os
from pathlib import Path
from typing import NamedTuple

from ...config.settings import Settings
from ...model.errors import UsageError
from ...model.report import Reporter
from ...programs.catalogue import DEPMOD
from ...programs.lookup import find_program
from ...system.files import digest, entries, remove_tree
from ..cache import Cache, Contents

MAX_KERNEL_SIZE = 2 << 30
_DRIVERS = (
    *("virtio_pci", "virtio_console", "virtio_net", "virtio_blk", "9pnet_virtio", "9p"),
    *("virtiofs", "crc32c_generic", "ext4", "overlay"),
)
_PACKAGE = "package-3"  # the key of the distribution's kernel. The number is that of its contents
_MODULES = Path("/lib/modules")


class Kernel(NamedTuple):
    path: Path
    drivers: list[Path]  # in the order to load them
    modules: Path  # the disk with those and all others


def obtain_kernel(
    settings: Settings, chosen: str | None, busybox: str, reporter: Reporter
) -> Kernel:
    """Prepare the user's kernel, else the machine's own, else its distribution's."""
    cache = Cache(settings, "kernels")
    source = Path(chosen) if chosen else _own_kernel()
    if source and os.path.isdir(source):
        return _kernel_in(*_obtain_built(cache, source, _depmod(settings, busybox), reporter))
    key, place, package = _PACKAGE, None, None
    if source:
        release = _inspect(source)
        place = _module_place(source.resolve(), release)
        if not place and (found := cache.find(_PACKAGE)) and found[1].release == release:
            package = found
        key = digest(source, _stamp(source), place and (place, _modules_stamp(place)), _PACKAGE)
        key += "-package" if package else ""

    def build(work: Path) -> Contents:
        from . import bzimage, packages

        origin = source or "the distribution's package"
        reporter.notice(f"preparing a kernel for tiny from {origin}; this happens once")
        (scratch := work / "scratch").mkdir()
        path = source or packages.fetch_kernel(scratch, reporter)
        reporter.progress("uncompressing the kernel")
        (work / "kernel").write_bytes(bzimage.fastest_form(image := path.read_bytes()))
        release = bzimage.release(image)
        if package:
            record = _borrow_modules(*package, work)
        else:
            reporter.progress("packing the kernel's modules")
            found = place if source else _module_place(path, release)
            record = _pack_modules(found or scratch, release, work, _depmod(settings, busybox))
        remove_tree(scratch)
        return record

    return _kernel_in(*cache.obtain(key, build, reporter))


def _obtain_built(
    cache: Cache, path: Path, depmod: list[str], reporter: Reporter
) -> tuple[Path, Contents]:
    """The cache's entry for what is in a build tree now."""
    from . import bzimage
    from .build_tree import BuildTree

    tree = BuildTree(path)
    release, modules = _inspect(tree.image), tree.modules_for_tiny(reporter)

    def build(work: Path) -> Contents:
        reporter.notice(f"preparing the kernel in {path}; this happens once for each build")
        reporter.progress("uncompressing the kernel")
        (work / "kernel").write_bytes(bzimage.fastest_form(tree.image.read_bytes()))
        reporter.progress("packing the kernel's modules")
        tree.install(modules, release, place := work / "scratch/installed")
        record = _pack_modules(place, release, work, depmod, wants_all=True)
        remove_tree(work / "scratch")
        return record

    key = digest([(it, _stamp(it)) for it in (tree.image, *modules)], _PACKAGE)
    cache.find(_PACKAGE)  # which counts as a use, so that many builds do not crowd it out
    return cache.obtain(key, build, reporter)


def _kernel_in(directory: Path, record: Contents) -> Kernel:
    drivers = [directory / name for name in record.modules]
    return Kernel(directory / "kernel", drivers, directory / record.modules_disk)


def _pack_modules(
    place: Path, release: str, work: Path, depmod: list[str], wants_all: bool = False
) -> Contents:
    from . import modules

    drivers = []
    for name, content in modules.with_needs(_DRIVERS, modules.module_files(place)):
        (work / f"{name}.ko").write_bytes(content)
        drivers.append(f"{name}.ko")
    disk = modules.write_disk(place, release or "0", work / "scratch/tree", work, depmod, wants_all)
    return Contents(release, tuple(drivers), modules_disk=disk)


def _depmod(settings: Settings, busybox: str) -> list[str]:
    """kmod's, whose binary indexes a guest's own kmod needs. busybox writes only the text ones."""
    try:
        return [find_program(settings, DEPMOD)]
    except UsageError:
        return [busybox, "depmod"]


def _borrow_modules(entry: Path, record: Contents, work: Path) -> Contents:
    import shutil

    for name in (*record.modules, record.modules_disk):
        shutil.copyfile(entry / name, work / name)
    return record


def _stamp(path: Path) -> tuple[int, int]:
    """A file's size and time. Without its inode, hosts with one system can share an entry."""
    found = path.stat()
    return found.st_size, found.st_mtime_ns


def _modules_stamp(place: Path) -> object:
    index = place / "modules.dep"  # installing any module rewrites it
    if index.exists():
        return _stamp(index)
    from .modules import module_files

    return sorted((name, _stamp(path)) for name, path in module_files(place).items())


def _own_kernel() -> Path | None:
    """The best installed kernel: one that can share files, and then the running one."""
    candidates = []
    for modules in entries(_MODULES):
        for path in (Path(f"/boot/vmlinuz-{modules.name}"), modules / "vmlinuz"):
            if os.access(path, os.R_OK):
                shares = (modules / "kernel/fs/9p").exists()
                running = modules.name == os.uname().release
                candidates.append((shares, running, path.stat().st_mtime, path))
    if not candidates:
        return None
    shares, _, _, path = max(candidates)
    # Debian's cloud kernel has no 9p, where its package of the generic kernel does.
    return path if shares or "cloud" not in str(path) else None


def _inspect(path: Path) -> str:
    """Return the kernel's release. Refuse a file that QEMU would not boot."""
    from . import bzimage

    try:
        if path.exists() and (not path.is_file() or path.stat().st_size > MAX_KERNEL_SIZE):
            raise UsageError(f"the kernel {path} must be a file of at most 2 GiB.")
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as image:
            if bzimage.is_kernel(image):
                if not bzimage.is_whole(image):
                    raise UsageError(f"the kernel {path} is cut short.", "Copy it again.")
                return bzimage.release(image)
    except ValueError:  # it is empty
        pass
    except OSError as error:
        raise UsageError(f"cannot read the kernel {path}: {error.strerror}.") from None
    raise UsageError(
        f"{path} is not a Linux kernel for x86.",
        "Give a bzImage (vmlinuz), a vmlinux built with CONFIG_PVH, or a build tree.",
    )


def _module_place(kernel: Path, release: str) -> Path | None:
    """Where a kernel's modules are: beside it, as in an unpacked package, or on this machine."""
    roots = (kernel.parent, kernel.parent.parent, Path("/"))
    places = [root / lib / "modules" / release for root in roots for lib in ("lib", "usr/lib")]
    if kernel.parent.name == release:
        places.insert(0, kernel.parent)
    return next((place for place in places if release and place.is_dir()), None)
