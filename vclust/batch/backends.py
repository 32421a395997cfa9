"""Chooses the backend."""

import os

from msgspec.structs import replace

from ..config.batch import BatchSettings
from ..config.settings import Settings
from ..model.errors import UsageError, nearest
from ..model.text import quoted
from .manager import BatchManager

_NAMES = ("local", "slurm", "drmaa")


def open_backend(settings: Settings, name: str) -> BatchManager:
    if name not in _NAMES:
        raise UsageError(f"there is no backend {quoted(name)}.", nearest(name, _NAMES))
    if settings.batch.type not in (None, name):  # the site has been set up for another
        settings = replace(settings, batch=BatchSettings(grid=settings.batch.grid))
    if name == "slurm":
        from .slurm.manager import SlurmManager

        return SlurmManager(settings)
    if name == "drmaa":
        from .drmaa.manager import DrmaaManager

        return DrmaaManager(settings)
    from .local.manager import LocalManager

    return LocalManager(settings)


def backend_for_allocation(settings: Settings, name: str | None) -> BatchManager:
    """The backend for a new job. Slurm is the default, so that no VM starts on a login node."""
    return open_backend(settings, name or settings.batch.type or _detected())


def backends_in_use(settings: Settings) -> list[BatchManager]:
    """The backends that may hold jobs, a scheduler first."""
    is_used = settings.batch.spank_plugin or (settings.job_dir / "slurm").exists()
    names = ["slurm"] if is_used and (settings.batch.type == "slurm" or _has_salloc()) else []
    if (settings.job_dir / "drmaa").exists():
        names.append("drmaa")
    return [open_backend(settings, name) for name in (*names, "local")]


def _detected() -> str:
    from .drmaa.environment import is_in_job

    # Slurm's wrappers for PBS scripts set PBS_NODEFILE too.
    if is_in_job(os.environ) and not os.environ.get("SLURM_JOB_ID"):
        return "drmaa"
    # Even with no slurm.conf: a site can give its configuration through DNS alone.
    return "slurm" if _has_salloc() else "local"


def _has_salloc() -> bool:
    return any(os.access(f"{directory}/salloc", os.X_OK) for directory in os.get_exec_path())
