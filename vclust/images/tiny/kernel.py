"""The kernel of the tiny image, with the modules that reach QEMU's devices."""

import mmap
import os
import re
from pathlib import Path
from typing import NamedTuple

from ...config.settings import Settings
from ...model.errors import UsageError
from ...model.report import Reporter
from ...system.files import digest, entries, remove_tree
from ..cache import Cache, Contents

MAX_KERNEL_SIZE = 2 << 30
_DRIVERS = ("virtio_pci", "virtio_console", "virtio_net", "9pnet_virtio", "9p", "virtiofs")
_MODULES = Path("/lib/modules")


class Kernel(NamedTuple):
    path: Path
    modules: list[Path]  # in the order to load them


def obtain_kernel(settings: Settings, chosen: str | None, reporter: Reporter) -> Kernel:
    """Prepare the user's kernel, else the machine's own, else its distribution's."""
    cache = Cache(settings, "kernels")
    source = Path(chosen) if chosen else _own_kernel()
    key, places = "package", list[Path]()
    if source:
        release = _inspect(source)
        places = _module_places(source.resolve(), release) or _cached_modules(cache, release)
        stamps = [_stamp(source), *map(_modules_stamp, places)]
        key = digest(source, places, stamps, _DRIVERS)

    def build(work: Path) -> Contents:
        from . import bzimage, kernel_package

        origin = source or "the distribution's package"
        reporter.notice(f"preparing a kernel for tiny from {origin}; this happens once")
        download = work / "download"
        download.mkdir()
        image = (source or kernel_package.fetch_kernel(download, reporter)).read_bytes()
        reporter.progress("uncompressing the kernel")
        (work / "kernel").write_bytes(bzimage.fastest_form(image))
        modules = _collect_modules([*places, download], work)
        remove_tree(download)
        return Contents(bzimage.release(image), tuple(modules))

    directory, record = cache.obtain(key, build, reporter)
    return Kernel(directory / "kernel", [directory / name for name in record.modules])


def _stamp(path: Path) -> tuple[int, int]:
    """A file's size and time. Without its inode, hosts with one system can share an entry."""
    found = path.stat()
    return found.st_size, found.st_mtime_ns


def _modules_stamp(place: Path) -> object:
    index = place / "modules.dep"  # installing any module rewrites it
    if index.exists():
        return _stamp(index)
    return sorted((name, _stamp(path)) for name, path in _modules_in([place]).items())


def _modules_in(places: list[Path]) -> dict[str, Path]:
    return {
        name.partition(".")[0].replace("-", "_"): path
        for place in places
        for parent, _, names in os.walk(place)
        for name in names
        if re.fullmatch(r"[\w-]+\.ko(\.(xz|gz|zst))?", name)
        and (path := Path(parent, name)).exists()
    }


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
        "Give a bzImage (vmlinuz), or a vmlinux built with CONFIG_PVH.",
    )


def _module_places(kernel: Path, release: str) -> list[Path]:
    """Where a kernel's modules are: beside it, as in an unpacked package, or on this machine."""
    roots = (kernel.parent, kernel.parent.parent, Path("/"))
    places = [root / lib / "modules" / release for root in roots for lib in ("lib", "usr/lib")]
    if kernel.parent.name == release:
        places.insert(0, kernel.parent)
    return [place for place in places if release and place.is_dir()][:1]


def _cached_modules(cache: Cache, release: str) -> list[Path]:
    found = cache.find("package")
    return [found[0]] if found and found[1].release == release else []


def _collect_modules(places: list[Path], work: Path) -> list[str]:
    """Copy the drivers, each after what it needs. One that is not there may be built in."""
    from .bzimage import decompress

    available = _modules_in(places)
    order = []

    def add(name: str) -> None:
        if path := available.pop(name, None):
            content = decompress(path.read_bytes())
            needs = re.search(rb"(?<![\w-])depends=([\w,-]*)\0", content)
            for needed in needs[1].decode().split(",") if needs else ():
                add(needed.replace("-", "_"))
            (work / f"{name}.ko").write_bytes(content)
            order.append(f"{name}.ko")

    for driver in _DRIVERS:
        add(driver)
    return order
