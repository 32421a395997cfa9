"""The public Python interface. doc/guide/python.md is its manual."""

from ..client.images import ImageDetails as ImageDetails, ImageRevision as ImageRevision
from ..client.keys import Keys as Keys
from ..model.errors import UsageError as UsageError, VclustError as VclustError
from ..protocol.calls import ServiceInfo as ServiceInfo
from ..protocol.key_calls import KeyInfo as KeyInfo
from ..protocol.task_calls import TaskInfo as TaskInfo
from .allocation import allocate as allocate, connect as connect, restore as restore
from .cluster import Cluster as Cluster
from .futures import TaskFuture as TaskFuture
from .images import Images as Images
from .results import RunResult as RunResult
