"""The public Python interface. doc/guide/python.md is its manual."""

from .. import __version__
from ..client.forward.ports import ForwardedPort
from ..client.gc import Garbage
from ..client.images.store import ImageDetails, ImageRevision
from ..client.keys import Keys
from ..client.net.capture import Capture
from ..client.net.faults import FaultInfo
from ..client.templates import (
    TemplateDetails,
    list_templates,
    show_template,
)
from ..client.vm.usage import VmUsage
from ..client.volumes import VolumeInfo, Volumes
from ..model.errors import UsageError, VclustError
from ..model.findings import Finding
from ..protocol.calls import ServiceInfo
from ..protocol.key_calls import KeyInfo
from ..protocol.task_calls import TaskInfo
from ..protocol.vm_calls import SnapshotInfo
from .allocation import allocate, connect, restore
from .cluster import Cluster
from .futures import TaskFuture
from .images import Images
from .jobs import Jobs, read_task_log
from .results import (
    JobDetails,
    JobInfo,
    RunResult,
    VmInfo,
)
from .testing.controls import VmFault
from .testing.fixtures import fixture
from .testing.network import Fault, Network
from .testing.vm import CommandFailed, Vm
from .upkeep import doctor, doctor_nodes, gc

__all__ = [
    "Capture",
    "Cluster",
    "CommandFailed",
    "Fault",
    "FaultInfo",
    "Finding",
    "ForwardedPort",
    "Garbage",
    "ImageDetails",
    "ImageRevision",
    "Images",
    "JobDetails",
    "JobInfo",
    "Jobs",
    "KeyInfo",
    "Keys",
    "Network",
    "RunResult",
    "ServiceInfo",
    "SnapshotInfo",
    "TaskFuture",
    "TaskInfo",
    "TemplateDetails",
    "UsageError",
    "VclustError",
    "Vm",
    "VmFault",
    "VmInfo",
    "VmUsage",
    "VolumeInfo",
    "Volumes",
    "__version__",
    "allocate",
    "connect",
    "doctor",
    "doctor_nodes",
    "fixture",
    "gc",
    "list_templates",
    "read_task_log",
    "restore",
    "show_template",
]
