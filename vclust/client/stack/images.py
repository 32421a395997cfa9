"""Finds, pulls or builds each service's image, and adds what that says about how it runs."""

from functools import cache

from msgspec.structs import asdict, replace

from ...config.settings import Settings
from ...images.repository import Images, Revision
from ...model.container import ContainerConfig, Healthcheck
from ...model.definition import HOSTFS
from ...model.errors import UsageError
from ...model.report import Reporter, blamed_on
from ...model.request import is_reserved
from ...model.service import parse_signal
from ...model.stack.project import Project, StackService, VolumeMount
from ...vm.templates.catalogue import Catalogue
from ...vm.templates.values import expand
from ..images import names as image_names

_SHELL = ("/bin/sh", "-c")


def with_images(settings: Settings, project: Project, reporter: Reporter) -> Project:
    """Afterwards each `command` is whole, and each healthcheck's `test` is a CMD or empty."""
    images, obtain = Images(settings), cache(image_names.obtain)
    # Builds come first, since another service may name the image that one makes.
    built = {it.name: _built(project, it, reporter) for it in project.services if it.build}
    services = []
    for service in project.services:
        with blamed_on(f"{service.image_place or service.place}: {service.name}"):
            if service.template:
                revision = _of_template(settings, service.template)
            elif service.image in ("tiny", HOSTFS) and not service.build:
                revision = images.for_template(service.image)
            else:
                policy = service.pull_policy
                revision = built.get(service.name) or obtain(service.image, reporter, policy)
        if revision and not service.template:
            service = replace(service, image=images.reference_to(revision))
        with blamed_on(f"{service.place}: {service.name}"):
            services.append(_completed(service, revision.container if revision else None))
    _check_conditions(services)
    return replace(project, services=tuple(services))


def _built(project: Project, service: StackService, reporter: Reporter) -> Revision | None:
    """None if it is to be pulled after all. Unlike Compose, this never runs an outdated build."""
    from ..build import build_image

    assert service.build
    name = image_names.local_name(service.image or f"{project.name}-{service.name}")
    if service.image and service.pull_policy == "always":
        return None
    found = image_names.existing(name) if service.pull_policy == "missing" else None
    return found or build_image(service.build, name, reporter)


def _of_template(settings: Settings, name: str) -> Revision | None:
    if name == "host":
        raise UsageError("`host` is not a VM.", "A hostfs VM runs the host's programs too.")
    catalogue = Catalogue(settings)
    image = catalogue.templates.resolve(name).get("image")
    return catalogue.images.for_template(expand(image.value)) if image and image.value else None


def _completed(service: StackService, config: ContainerConfig | None) -> StackService:
    given = config or ContainerConfig()
    entrypoint = given.entrypoint if service.entrypoint is None else service.entrypoint
    default = given.cmd if service.entrypoint is None else ()
    command = (*entrypoint, *(default if service.command is None else service.command))
    if config and not command and not service.template:
        raise UsageError("it has no `command`, and its image has no ENTRYPOINT or CMD.")
    return replace(
        service,
        entrypoint=(),
        command=command,
        healthcheck=_healthcheck(service.healthcheck, given),
        stop_signal=service.stop_signal or parse_signal(given.stop_signal or "TERM"),
        mounts=(*service.mounts, *_uncovered(service, given.volumes)),
    )


def _healthcheck(own: Healthcheck, config: ContainerConfig) -> Healthcheck:
    check = replace(config.healthcheck, **{key: it for key, it in asdict(own).items() if it})
    match check.test:
        case ("CMD-SHELL", *words) if words:
            return replace(check, test=("CMD", *(config.shell or _SHELL), *words))
        case ("CMD", _, *_):
            return check
    return Healthcheck()


def _uncovered(service: StackService, paths: tuple[str, ...]) -> list[VolumeMount]:
    """The image's VOLUMEs that would be hidden by a mount, or read-only with the root."""
    targets = [it.target for it in service.mounts]
    return [
        VolumeMount("", path)
        for path in dict.fromkeys("/" + it.strip("/") for it in paths)
        if path not in targets and not is_reserved(path)
        if service.read_only or any(path.startswith(f"{it}/") for it in targets)
    ]


def _check_conditions(services: list[StackService]) -> None:
    by_name = {it.name: it for it in services}
    for service in services:
        for need in service.depends_on:
            other, start = by_name[need.service], f"{need.place}: {service.name} waits until"
            if need.condition == "service_healthy" and not other.healthcheck.test:
                raise UsageError(f"{start} {other.name} is healthy, and that has no healthcheck.")
