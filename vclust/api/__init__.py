"""The public Python interface. doc/guide/python.md is its manual."""

from ..client.gc import Garbage as Garbage
from ..client.images import ImageDetails as ImageDetails, ImageRevision as ImageRevision
from ..client.keys import Keys as Keys
from ..client.templates import (
    TemplateDetails as TemplateDetails,
    list_templates as list_templates,
    show_template as show_template,
)
from ..model.errors import UsageError as UsageError, VclustError as VclustError
from ..model.findings import Finding as Finding
from ..protocol.calls import ServiceInfo as ServiceInfo
from ..protocol.key_calls import KeyInfo as KeyInfo
from ..protocol.task_calls import TaskInfo as TaskInfo
from .allocation import allocate as allocate, connect as connect, restore as restore
from .cluster import Cluster as Cluster
from .futures import TaskFuture as TaskFuture
from .images import Images as Images
from .jobs import Jobs as Jobs, read_task_log as read_task_log
from .results import (
    JobDetails as JobDetails,
    JobInfo as JobInfo,
    RunResult as RunResult,
    VmInfo as VmInfo,
)
from .upkeep import doctor as doctor, doctor_nodes as doctor_nodes, gc as gc
