"""All the templates and images that a request can name."""

from msgspec.structs import replace

from ...config.settings import Settings
from ...config.templates import Templates, Value
from ...images.repository import Images
from ...model.definition import Template, parse_parts
from ...model.errors import UsageError
from ...model.report import blamed_on
from ...model.request import MAX_CPUS, Request
from ...model.stack.project import StackService
from ..boot.cloud_init import CloudInitBoot
from ..spec import VmSpec
from . import services
from .reader import TemplateReader
from .values import Problems


class Catalogue:
    """All templates and images that the user can name."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.images = Images(settings)
        self.templates = Templates(settings.cache_dir, self.images.names)

    def size(self, request: Request, has_resource_sets: bool = False) -> Request:
        """The request, with the templates that it names."""
        names = dict.fromkeys(name for name, _ in parse_parts(request.definition))
        found = [self._reader(name, request) for name in names]
        limited = {name for name, it in _services(request).items() if it.cpus or it.memory}
        templates = (reader.template() for reader in found)
        sized = (it._replace(is_fixed=it.name in limited) for it in templates)
        request = replace(request, catalogue=tuple(sized))
        sets = {r.values["resource-set"].value: r for r in found if "resource-set" in r.values}
        if request.resource_set is None and sets.keys() - {"default"}:
            if len(sets) > 1:
                raise UsageError(f"the templates' resource-sets differ: {', '.join(sets)}.")
            ((chosen, reader),) = sets.items()
            with reader.blaming("resource-set"):
                if not has_resource_sets:
                    raise UsageError(
                        "any but `default` needs a site with vclust's Slurm plugin or its setup "
                        "helper."
                    )
            request = replace(request, resource_set=chosen)
        return request

    def specs(self, request: Request) -> dict[str, VmSpec]:
        """The spec of each template. The files that vclust makes itself are still missing."""
        specs = {it.name: self._spec(request, it) for it in request.catalogue if it.is_vm}
        takes_user_data = any(isinstance(it.boot, CloudInitBoot) for it in specs.values())
        if request.user_data is not None and not takes_user_data:
            raise UsageError(
                f"--user-data needs a VM with cloud-init, and {request.definition} has none.",
                "Use a cloud image; `vclust image import` takes one in.",
            )
        return specs

    def problems(self, name: str) -> list[UsageError]:
        """What would keep that template from being used on any backend, or inherited from."""
        try:
            values = self.templates.resolve(name)
            if "image" not in values or "placeholder" in values:
                misread = ((key, it) for key, it in values.items() if it.problem)
                return [UsageError(f"{it.place}: {k}: {it.problem}", it.hint) for k, it in misread]
            reader = self._reader(name, Request(name))
            reader.template()
            reader.spec(Request(name), MAX_CPUS)
        except UsageError as error:
            return error.each if isinstance(error, Problems) else [error]
        return []

    def _spec(self, request: Request, template: Template) -> VmSpec:
        reader, cpus = self._reader(template.name, request), request.cpus_of(template)
        if not request.stack:
            return reader.spec(request, cpus)
        service = _services(request)[template.name]
        with blamed_on(service.place):
            spec = reader.spec(services.with_directories(request, service), cpus)
        return services.equipped(self._settings, request.stack, service, spec)

    def _reader(self, name: str, request: Request) -> TemplateReader:
        if service := _services(request).get(name):
            base = self.templates.resolve(service.template) if service.template else {}
            values = services.values_of(request, service, base)
        else:
            values = self.templates.resolve(name)
        if request.image and name != "host":
            values = values | {"image": Value(request.image, "--image", "", 0)}
        return TemplateReader(self._settings, self.images, name, values)


def _services(request: Request) -> dict[str, StackService]:
    return {it.name: it for it in request.stack.services} if request.stack else {}
