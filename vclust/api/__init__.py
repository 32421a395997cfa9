"""The public Python interface. doc/guide/python.md is its manual."""

from ..client.images import ImageDetails, ImageRevision
from ..client.keys import Keys
from ..model.errors import UsageError, VclustError
from ..protocol.calls import ServiceInfo
from ..protocol.key_calls import KeyInfo
from ..protocol.task_calls import TaskInfo
from .allocation import allocate, connect, restore
from .cluster import Cluster
from .futures import TaskFuture
from .images import Images
from .results import RunResult

__all__ = [
    "Cluster",
    "ImageDetails",
    "ImageRevision",
    "Images",
    "KeyInfo",
    "Keys",
    "RunResult",
    "ServiceInfo",
    "TaskFuture",
    "TaskInfo",
    "UsageError",
    "VclustError",
    "allocate",
    "connect",
    "restore",
]
