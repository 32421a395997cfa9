"""A private cluster of real virtual machines for the life of one job.

The names in ``__all__`` are the whole public Python interface. Every submodule is internal.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .api import *

__version__ = "0.2.0.dev0"

__all__ = [
    "Cluster",
    "Finding",
    "Garbage",
    "ImageDetails",
    "ImageRevision",
    "Images",
    "JobDetails",
    "JobInfo",
    "Jobs",
    "KeyInfo",
    "Keys",
    "RunResult",
    "ServiceInfo",
    "TaskFuture",
    "TaskInfo",
    "TemplateDetails",
    "UsageError",
    "VclustError",
    "VmInfo",
    "__version__",
    "allocate",
    "connect",
    "doctor",
    "doctor_nodes",
    "gc",
    "list_templates",
    "read_task_log",
    "restore",
    "show_template",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """On first use, since every command and agent imports this package."""
        if name not in __all__:
            raise AttributeError(f"module 'vclust' has no attribute {name!r}")
        from . import api

        return getattr(api, name)

    def __dir__() -> list[str]:
        return __all__
