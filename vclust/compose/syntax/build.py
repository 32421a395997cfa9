"""A service's `build`."""

import re

from ...model.errors import UsageError
from ..nodes import Node
from .forms import Form, listed, only, pairs, refused, scalar, text, warned
from .mounts import labels
from .scalars import flag, host_path, setting

OWN_VM = "each service is a VM of its own"
platform = only(
    ("", "linux", "amd64", "x86_64", "linux/amd64", "linux/x86_64", "linux/amd64/v1"),
    "VMs run linux/amd64",
    scalar(str.lower),
)
isolation = only(("", "default"), OWN_VM)


def local_path(node: Node) -> Node:
    if re.match(r"[a-z][a-z0-9+-]*://|git@|github\.com/", text(node).value):
        raise UsageError("a URL cannot be honoured.", "Fetch it, and give its path.")
    return host_path(node.having(node.value or "."))


_NOT_IN_BUILDS = ("ssh", "secrets", "additional_contexts", "extra_hosts", "ulimits", "shm_size")
BUILD: dict[str, Form] = {
    "context": local_path,
    "dockerfile": text,
    "dockerfile_inline": text,
    "target": text,
    "args": pairs(setting, inherits=True),
    "no_cache": flag,
    "pull": flag,
    # Accepted
    "labels": labels,
    "cache_from": listed(text),
    "cache_to": warned(listed(text), "the cache stays with the user's images"),
    "tags": warned(listed(text), "the image gets one name"),
    "entitlements": listed(text),
    "privileged": flag,
    "isolation": isolation,
    "platforms": listed(platform),
    "network": only(("", "default", "host"), "a build has its VM's network"),
    **dict.fromkeys(("provenance", "sbom"), only(("false",), "builds make no attestations")),
    # Refused
    **dict.fromkeys(_NOT_IN_BUILDS, refused("builds do not take it")),
    "no_cache_filter": refused("builds do not take it. Use `no_cache`"),
}
