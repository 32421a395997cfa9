"""The settings in force: the site's file, then the user's, then the environment."""

import os
from pathlib import Path
from typing import Any

from msgspec import Struct

from ..model.errors import UsageError
from ..model.units import parse_size, parse_timeout
from ..system.directories import check_private, make_directory, xdg
from .batch import TRUE, BatchSettings, parse_batch
from .reading import SITE_DIR, absolute_path, read_cached

_DIRECTORIES = ("local-dir", "job-dir", "image-dir")
# The settings that the environment can give, by their variables.
_VARIABLES = {
    "VCLUST_" + key.upper().replace("-", "_"): key
    for key in ("qemu", "etcd", "busybox", *_DIRECTORIES)
}


class Settings(Struct, frozen=True):
    local_dir: Path
    state_dir: Path
    cache_dir: Path
    job_dir: Path
    image_dir: Path
    site_images: tuple[str, ...] = ("/var/lib/vclust/images",)
    nat: bool = True
    qemu: str | None = None
    etcd: str | None = None
    busybox: str | None = None
    kernel: str | None = None
    accelerator: str = "auto"
    boot_timeout: float = 60
    grace_period: float = 5
    etcd_idle_time: float = 5
    warm_cache_size: int = 2048  # MiB
    mpirun: tuple[str, ...] = ("mpirun", "-n", "%{slots}", "-machinefile", "%{machinefile}")
    batch: BatchSettings = BatchSettings()

    def local(self, name: str) -> Path:
        """A part of the host-local directory, made if need be."""
        if not os.path.lexists(self.local_dir):
            make_directory(self.local_dir)
        check_private(self.local_dir)
        return make_directory(self.local_dir / name)

    def absolute_paths(self) -> dict[str, str]:
        """Settings from the environment that another directory would change the meaning of."""
        return {
            variable: str(getattr(self, key.replace("-", "_")))
            for variable, key in _VARIABLES.items()
            if os.environ.get(variable)
        }


def convert(key: str, value: Any) -> str | float | tuple[str, ...]:
    """A value that has passed the schema, as Settings holds it."""
    if key == "site-images":
        return tuple(map(absolute_path, [value] if isinstance(value, str) else value))
    if key == "mpirun":
        return _words(value)
    if key == "nat":
        return value in TRUE
    if key in ("boot-timeout", "grace-period", "etcd-idle-time"):
        return parse_timeout(str(value))
    if key == "warm-cache-size":
        return parse_size(str(value))
    is_path = key in (*_DIRECTORIES, "kernel") or "/" in value or "\0" in value
    return absolute_path(value) if is_path else str(value)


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
    values: dict[str, Any] = {}
    batch: dict[str, Any] = {}
    for name, directory in (("site", SITE_DIR), ("user", xdg("XDG_CONFIG_HOME", ".config"))):
        values |= read_cached(directory / "config.yaml", cache_dir / f"{name}-config.json", _parse)
        cache = cache_dir / f"{name}-batch.json"
        batch = read_cached(directory / "batch.yaml", cache, parse_batch) or batch  # not merged
    for variable, key in _VARIABLES.items():
        if value := os.environ.get(variable):
            values[key] = os.path.abspath(value) if "/" in value or key in _DIRECTORIES else value
    options: dict[str, Any] = {key.replace("-", "_"): convert(key, values[key]) for key in values}
    options["batch"] = BatchSettings.from_values(batch)

    def place(name: str) -> Path | None:
        text = options.pop(name, "").replace("%{uid}", str(os.getuid()))
        return Path(text) if text else None

    state_dir = xdg("XDG_STATE_HOME", ".local/state")
    # Not TMPDIR: all of a user's commands on a host must meet in one place.
    local_dir = place("local_dir") or Path(f"/tmp/vclust-{os.getuid()}")
    job_dir = place("job_dir") or state_dir
    image_dir = place("image_dir") or xdg("XDG_DATA_HOME", ".local/share") / "images"
    return Settings(local_dir, state_dir, cache_dir, job_dir, image_dir, **options)


def _parse(path: Path, text: bytes) -> dict[str, Any]:
    from .document import parse_document

    return parse_document(path, text, "config", convert)
