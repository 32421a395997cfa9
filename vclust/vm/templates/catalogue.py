"""All the templates and images that a request can name."""

from msgspec.structs import replace

from ...config.settings import Settings
from ...config.templates import Templates, Value
from ...images.repository import Images
from ...model.definition import parse_parts
from ...model.errors import UsageError
from ...model.request import MAX_CPUS, Request
from ..spec import VmSpec
from .reader import TemplateReader
from .values import Problems


class Catalogue:
    """All templates and images that the user can name."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.images = Images(settings)
        self.templates = Templates(settings.cache_dir, self.images.names)

    def size(self, request: Request, has_site_networks: bool = False) -> Request:
        """The request, with the templates that it names."""
        names = dict.fromkeys(name for name, _ in parse_parts(request.definition))
        found = [self._reader(name, request.image) for name in names]
        request = replace(request, catalogue=tuple(reader.template() for reader in found))
        sets = {r.values["resource-set"].value: r for r in found if "resource-set" in r.values}
        if request.resource_set is None and sets.keys() - {"default"}:
            if len(sets) > 1:
                raise UsageError(f"the templates' resource-sets differ: {', '.join(sets)}.")
            ((chosen, reader),) = sets.items()
            with reader.blaming("resource-set"):
                if not has_site_networks:
                    raise UsageError("any but `default` needs a site with vclust's Slurm plugin.")
            request = replace(request, resource_set=chosen)
        return request

    def specs(self, request: Request) -> dict[str, VmSpec]:
        """The spec of each template. The files that vclust makes itself are still missing."""
        return {
            it.name: self._reader(it.name, request.image).spec(request, request.cpus_of(it))
            for it in request.catalogue
            if it.is_vm
        }

    def problems(self, name: str) -> list[UsageError]:
        """What would keep that template from being used on any backend, or inherited from."""
        try:
            values = self.templates.resolve(name)
            if "image" not in values or "placeholder" in values:
                misread = ((key, it) for key, it in values.items() if it.problem)
                return [UsageError(f"{it.place}: {k}: {it.problem}", it.hint) for k, it in misread]
            reader = self._reader(name)
            reader.template()
            reader.spec(Request(name), MAX_CPUS)
        except UsageError as error:
            return error.each if isinstance(error, Problems) else [error]
        return []

    def _reader(self, name: str, image: str | None = None) -> TemplateReader:
        values = self.templates.resolve(name)
        if image and name != "host":
            values = values | {"image": Value(image, "--image", "", 0)}
        return TemplateReader(self._settings, self.images, name, values)
