"""Reads a request's Compose files, and gets the images, directories and volumes that they need."""

import os
import stat
from collections.abc import Iterator

from msgspec.structs import replace

from ...compose.project import load
from ...config.settings import Settings
from ...model.errors import UsageError, os_errors_as
from ...model.report import Reporter, blamed_on
from ...model.request import Request
from ...model.stack import volumes
from ...model.stack.project import (
    MAX_COPIED,
    AnyMount,
    Bind,
    GivenFile,
    Project,
    Restart,
    VolumeMount,
)
from ...vm.storage.volumes import VolumeStore
from .images import with_images


def with_stack(settings: Settings, request: Request, reporter: Reporter) -> Request:
    """The request with its services as its definition. Each image is a revision by then."""
    files = request.compose
    assert files
    for option, value in (("--image", request.image), ("-r", request.restore)):
        if value is not None:
            raise UsageError(f"{option} cannot go with a Compose file, which names its own images.")
    project = load(
        files.paths,
        profiles=files.profiles,
        env_files=files.env_files,
        name=files.project_name,
        exit_code_from=files.exit_code_from,
        environment=os.environ,
        notice=reporter.notice,
    )
    present = {it.name for it in project.services if it.replicas}
    services = tuple(
        replace(
            it,
            mounts=tuple(map(_checked, it.mounts)),
            restart=Restart() if it.name == project.exit_code_from else it.restart,
            depends_on=tuple(need for need in it.depends_on if need.service in present),
        )
        for it in project.services
        if it.name in present
    )
    project = replace(project, services=services)
    volumes.owners(project)
    for mount in _named_volumes(project):
        with blamed_on(mount.place):
            if not VolumeStore(settings).has(mount.volume) and mount.is_external:
                raise UsageError(
                    f"the external volume {mount.volume} is not there.",
                    f"Make it with: vclust volume create {mount.volume}",
                )
    project = with_images(settings, project, reporter)
    counts = (it.name if it.replicas == 1 else f"{it.name}:{it.replicas}" for it in services)
    return replace(request, definition=",".join(counts), stack=project)


def make_storage(settings: Settings, project: Project, must_be_free: bool) -> None:
    """Make the directories and volumes that are not there yet."""
    for mount in (it for service in project.services for it in service.mounts):
        if isinstance(mount, Bind) and mount.way == "share":
            with os_errors_as(UsageError, f"{mount.place}: cannot make {mount.source}"):
                os.makedirs(mount.source, exist_ok=True)
    store = VolumeStore(settings)
    for mount in _named_volumes(project):
        store.create(mount.volume, project.name)
        if must_be_free and (user := store.describe(mount.volume).used_by):
            raise UsageError(
                f"{mount.place}: the volume {mount.volume} is in use by {user}.",
                "End that job, or give this one volumes of its own with --project-name.",
            )


def _named_volumes(project: Project) -> Iterator[VolumeMount]:
    return (it for service in project.services for it in volumes.named_volumes(service))


def _checked(mount: AnyMount) -> AnyMount:
    """The mount with the way in which its source is to reach the VM."""
    if not isinstance(mount, Bind | GivenFile) or not mount.source:
        return mount
    source = os.path.realpath(mount.source)
    if isinstance(mount, Bind) and mount.may_create and not os.path.exists(source):
        return replace(mount, source=source, way="share")
    with blamed_on(mount.place), os_errors_as(UsageError, f"cannot read {mount.source}"):
        found = os.stat(source)
        if isinstance(mount, Bind) and stat.S_ISDIR(found.st_mode):
            return replace(mount, source=source, way="share")
        if not stat.S_ISREG(found.st_mode):
            raise UsageError(f"{mount.source} is not a plain file.")
        os.close(os.open(source, os.O_RDONLY))
        if isinstance(mount, GivenFile) and found.st_size > MAX_COPIED:
            raise UsageError(
                f"{mount.source} is past the limit of {MAX_COPIED >> 20} MiB.",
                "A larger secret or config can be mounted under `volumes`.",
            )
    if isinstance(mount, GivenFile):
        return replace(mount, source=source)
    if (
        read_only := mount.read_only or not os.access(source, os.W_OK)
    ) and found.st_size <= MAX_COPIED:
        return replace(mount, source=source, read_only=True, way="copy")
    return replace(mount, source=source, read_only=read_only, way="link")
