"""The first step of a new job, which loads little: its settings and its backend."""

from typing import NamedTuple

from msgspec.structs import replace

from ...batch.backends import backend_for_allocation
from ...batch.manager import BatchManager
from ...config.settings import Settings, load_settings
from ...model.request import Request


class Backend(NamedTuple):
    settings: Settings
    manager: BatchManager


def backend_of(request: Request) -> Backend:
    settings = load_settings()
    if request.boot_timeout:  # etcd's start follows it too
        settings = replace(settings, boot_timeout=request.boot_timeout)
    return Backend(settings, backend_for_allocation(settings, request.backend))
