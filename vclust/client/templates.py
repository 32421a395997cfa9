"""Describing templates."""

from msgspec import Struct

from ..config.settings import load_settings
from ..model.errors import UsageError
from ..vm.templates.catalogue import Catalogue


class TemplateValue(Struct):
    value: object
    template: str  # the one that it is inherited from
    source: str


class TemplateDetails(Struct):
    """A template, as `vclust template show --json` describes it."""

    name: str
    description: str | None
    image: str | None
    source: str
    values: dict[str, TemplateValue]
    problems: list[str]


def template_names() -> list[str]:
    return Catalogue(load_settings()).templates.names()


def list_templates() -> list[TemplateDetails]:
    catalogue, found = Catalogue(load_settings()), []
    for name in catalogue.templates.names():
        try:
            found.append(_describe(catalogue, name))
        except UsageError as error:
            source = catalogue.templates.source(name)
            found.append(TemplateDetails(name, None, None, source, {}, [str(error)]))
    return found


def show_template(name: str) -> TemplateDetails:
    return _describe(Catalogue(load_settings()), name)


def template_problems() -> dict[str, list[UsageError]]:
    catalogue = Catalogue(load_settings())
    return {name: catalogue.problems(name) for name in catalogue.templates.names()}


def _describe(catalogue: Catalogue, name: str) -> TemplateDetails:
    values = catalogue.templates.resolve(name)
    return TemplateDetails(
        name,
        values["description"].value if "description" in values else None,
        values["image"].value if "image" in values else None,
        catalogue.templates.source(name),
        {key: TemplateValue(it.value, it.template, it.place) for key, it in values.items()},
        [line for error in catalogue.problems(name) for line in str(error).split("\n")],
    )
