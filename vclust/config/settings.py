"""The settings in force: the site's file, then the user's, then the environment."""

import os
import stat
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ..model.errors import UsageError
from ..model.units import PortRange, parse_ports, parse_size, parse_timeout
from ..system.directories import make_directory, xdg
from .batch import BatchSettings, parse_batch
from .cache import read_cached
from .files import SITE_DIR, TRUE, Text, absolute_path
from .site import BatchFile

_DIRECTORIES = ("local-dir", "job-dir", "image-dir", "volume-dir", "program-dir")
# The settings that the environment can give, by their variables.
_VARIABLES = {
    "VCLUST_" + key.upper().replace("-", "_"): key
    for key in ("qemu", "etcd", "busybox", "virtiofsd", *_DIRECTORIES)
}


class Settings(Struct, frozen=True):
    local_dir: Path
    state_dir: Path
    cache_dir: Path
    job_dir: Path
    image_dir: Path
    volume_dir: Path
    program_dir: Path
    site_images: tuple[str, ...] = ("/var/lib/vclust/images",)
    nat: bool = True
    qemu: str | None = None
    etcd: str | None = None
    busybox: str | None = None
    virtiofsd: str | None = None
    kernel: str | None = None
    accelerator: str = "auto"
    boot_timeout: float = 60
    grace_period: float = 5
    etcd_idle_time: float = 5
    warm_cache_size: int = 2048  # MiB
    port_range: PortRange | None = None
    interface: str | None = None  # for the guests' traffic between hosts
    mpirun: tuple[str, ...] = ("mpirun", "-n", "%{slots}", "-machinefile", "%{machinefile}")
    batch: BatchSettings = BatchSettings()

    def local(self, name: str) -> Path:
        """A part of the host-local directory, made if need be."""
        if not os.path.lexists(self.local_dir):
            make_directory(self.local_dir)
        _check_private(self.local_dir)
        return make_directory(self.local_dir / name)

    def absolute_paths(self) -> dict[str, str]:
        """The settings that come from the environment, in a form that holds in any directory."""
        return {
            variable: str(getattr(self, key.replace("-", "_")))
            for variable, key in _VARIABLES.items()
            if os.environ.get(variable)
        }


def _check_private(path: Path) -> None:
    """Refuse a directory that another user could read, or could have put there."""
    found = path.lstat()
    if not stat.S_ISDIR(found.st_mode):
        fault = "is a link or a file, not a directory"
    elif found.st_uid != os.getuid():
        fault = f"belongs to uid {found.st_uid}, not to you"
    elif found.st_mode & 0o077:
        fault = f"has mode {stat.S_IMODE(found.st_mode):o}, where it must have 700"
    else:
        return
    raise UsageError(
        f"{path} {fault}.", "Remove it, or choose another place with VCLUST_LOCAL_DIR."
    )


def convert(key: str, value: Text) -> str | float | tuple[str, ...] | PortRange:
    """Turn a value that has passed the schema into what Settings holds."""
    if isinstance(value, list):  # of site-images
        return tuple(map(absolute_path, value))
    if key == "mpirun":
        return _words(value)
    if key == "nat":
        return value in TRUE
    if key in ("boot-timeout", "grace-period", "etcd-idle-time"):
        return parse_timeout(value)
    if key == "warm-cache-size":
        return parse_size(value)
    if key == "port-range":
        return parse_ports(value)
    is_path = key in (*_DIRECTORIES, "kernel", "site-images") or "/" in value or "\0" in value
    return absolute_path(value) if is_path else value


def _words(value: str) -> tuple[str, ...]:
    import shlex

    try:
        words = tuple(shlex.split(value))
    except ValueError as error:
        raise UsageError(f"{error}.") from None
    if not words:
        raise UsageError("it names no program.")
    return words


def load_settings() -> Settings:
    cache_dir = xdg("XDG_CACHE_HOME", ".cache")
    values, batch = dict[str, Text](), BatchFile()
    for name, directory in (("site", SITE_DIR), ("user", xdg("XDG_CONFIG_HOME", ".config"))):
        cache = cache_dir / f"{name}-config.json"
        values |= read_cached(directory / "config.yaml", cache, _parse, dict[str, Text]) or {}
        cache = cache_dir / f"{name}-batch.json"
        found = read_cached(directory / "batch.yaml", cache, parse_batch, BatchFile)
        if found and found.type:  # the user's replaces the site's whole
            batch = found
    for variable, key in _VARIABLES.items():
        if value := os.environ.get(variable):
            values[key] = os.path.abspath(value) if "/" in value or key in _DIRECTORIES else value
    options = {key.replace("-", "_"): convert(key, values[key]) for key in values}

    def place(name: str) -> Path | None:
        text = str(options.pop(name, "")).replace("%{uid}", str(os.getuid()))
        return Path(text) if text else None

    state_dir = xdg("XDG_STATE_HOME", ".local/state")
    # Not TMPDIR: all of a user's commands on a host must meet in one place.
    local_dir = place("local_dir") or Path(f"/tmp/vclust-{os.getuid()}")
    job_dir = place("job_dir") or state_dir
    image_dir, volume_dir, program_dir = (
        place(f"{kind}_dir") or xdg("XDG_DATA_HOME", ".local/share") / f"{kind}s"
        for kind in ("image", "volume", "program")
    )
    settings = Settings(
        local_dir, state_dir, cache_dir, job_dir, image_dir, volume_dir, program_dir
    )
    return replace(settings, batch=BatchSettings.from_values(batch), **options)


def _parse(path: Path, text: bytes) -> dict[str, Text]:
    from .document import parse_document

    def check(key: str, value: str) -> str:
        convert(key, value)
        return value  # it is cached as text, since `~` depends on the environment

    return parse_document(path, text, "config", dict[str, Text], check)
