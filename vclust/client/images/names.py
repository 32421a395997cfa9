"""What the names of images mean in a Dockerfile or a Compose file, which write them as Docker."""

import re

from ...config.settings import load_settings
from ...images.containers.references import SCHEME, parse_reference
from ...images.repository import Images, Revision
from ...model.definition import BUILT_IN, HOSTFS, NAME
from ...model.errors import UsageError
from ...model.report import Reporter
from ...model.stack.project import PullPolicy
from ...model.text import quoted
from ...system.files import digest

_LONGEST_NAME = 64
_OWN_FORM = rf"(?:(user|site):)?({NAME})(@[0-9]+)?"


def local_name(reference: str) -> str:
    """The name of an image for a tag: `app:latest` is app, and `shop/web:1.2` is shop-web-1.2."""
    if re.fullmatch(NAME, reference):
        return reference
    found = parse_reference(reference)
    path = f"{found.registry}/{found.repository}"
    path = re.sub(r"^(docker\.io/(library/)?|localhost/)", "", path)
    tag = "" if found.tag == "latest" else found.tag
    whole = f"{path}-{tag}-{found.digest.removeprefix('sha256:')[:12]}"
    name = re.sub(r"[^\w.]+", "-", whole).strip("-")
    if len(name) > _LONGEST_NAME:
        return f"{name[-(_LONGEST_NAME - 9) :].lstrip('-._')}-{digest(whole)[:8]}"
    return name


def existing(reference: str) -> Revision | None:
    """The user's or the site's image of that name, or else the last pull of it."""
    images = Images(load_settings())
    own = re.fullmatch(_OWN_FORM, reference)
    if own and (own[3] or any(it.numbers(own[2]) for it in images.scopes[own[1] or ""])):
        return images.find(reference)
    parsed, name = parse_reference(reference), local_name(reference)
    if not parsed.digest and any(it.numbers(name) for it in images.all):
        found = images.find(name)
        if _is_meant(found, str(parsed)):
            return found
    pulls = (it for it in images.revisions() if it.origin == str(parsed))
    return max(pulls, key=lambda it: it.created, default=None)


def obtain(reference: str, reporter: Reporter, policy: PullPolicy = "") -> Revision:
    """The `existing` image, or else one from its registry."""
    if policy != "always" and (found := existing(reference)):
        return found
    if policy == "never":
        raise UsageError(
            f"there is no image {quoted(reference)}, and it may not be pulled.",
            "`vclust image list` shows the images.",
        )
    from .importing import Importer, source_of

    settings, name = load_settings(), local_name(reference)
    images, source = Images(settings), source_of(SCHEME + reference.removeprefix(SCHEME))
    importer = Importer(settings, images, images.own, reporter)
    is_free = name not in (*BUILT_IN, HOSTFS, *images.names())
    with reporter.working():
        if policy == "always":
            is_free = is_free and not existing(reference)
            is_same = name in images.names() and images.find(name).origin == source.origin
            return importer.add(source, name if is_free or is_same else None)
        return importer.obtain(source, name if is_free else "")


def _is_meant(revision: Revision, origin: str) -> bool:
    """Not if it has its name by chance, as a pull of other/python:3.12 is named python-3.12."""
    if not revision.origin.startswith(SCHEME) or revision.origin == origin:
        return True
    return parse_reference(revision.origin).short_name != revision.name
