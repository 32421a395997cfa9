"""Describing templates."""

from typing import Any

from ..config.settings import load_settings
from ..model.errors import UsageError
from ..vm.catalogue import Catalogue


def list_templates() -> list[dict[str, Any]]:
    catalogue = Catalogue(load_settings())
    templates = catalogue.templates
    found = []
    for name in templates.names():
        try:
            found.append(_describe(catalogue, name))
        except UsageError as error:
            blank: dict[str, Any] = {"name": name, "description": None, "image": None, "values": {}}
            found.append(blank | {"source": templates.source(name), "problems": [str(error)]})
    return found


def show_template(name: str) -> dict[str, Any]:
    return _describe(Catalogue(load_settings()), name)


def _describe(catalogue: Catalogue, name: str) -> dict[str, Any]:
    templates = catalogue.templates
    values = templates.resolve(name)
    is_abstract = "image" not in values or "placeholder" in values
    misread = [f"{it.place}: {key}: {it.problem}" for key, it in values.items() if it.problem]
    return {
        "name": name,
        **{key: values[key].value if key in values else None for key in ("description", "image")},
        "source": templates.source(name),
        "values": {
            key: {"value": it.value, "template": it.template, "source": it.place}
            for key, it in values.items()
        },
        "problems": misread if is_abstract else catalogue.problems(name),
    }
