"""References to images in registries, as Docker writes them."""

import ipaddress
import re
from typing import NamedTuple

from ...model.errors import UsageError
from ...model.text import quoted

SCHEME = "docker://"
_HUB = "docker.io"
_MAX_REPOSITORY = 255  # characters, as in Docker
_HOST = r"(?:[A-Za-z0-9][A-Za-z0-9.-]{0,252}|\[[0-9a-fA-F:]{1,39}\])(?::[0-9]{1,5})?"
_COMPONENT = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REST = rf"({_COMPONENT}(?:/{_COMPONENT})*)(?::(\w[\w.-]{{0,127}}))?(?:@(sha256:[0-9a-f]{{64}}))?"


class Reference(NamedTuple):
    registry: str
    repository: str
    tag: str
    digest: str

    def __str__(self) -> str:
        """In full. A digest takes the place of a tag."""
        version = f"@{self.digest}" if self.digest else f":{self.tag}"
        return f"{SCHEME}{self.registry}/{self.repository}{version}"

    @property
    def short_name(self) -> str:
        """Such as `python-3.12`, for the image that is made of it."""
        version = self.tag or self.digest.removeprefix("sha256:")[:12]
        name = self.repository.rpartition("/")[2]
        return name if version == "latest" else f"{name}-{version}"

    @property
    def is_on_loopback(self) -> bool:
        host = re.sub(r":[0-9]+$", "", self.registry).strip("[]")
        try:
            return ipaddress.ip_address(host).is_loopback
        except ValueError:
            return host == "localhost"


def parse_reference(text: str) -> Reference:
    """Read `[docker://][REGISTRY/]REPOSITORY[:TAG][@DIGEST]`, with Docker's defaults."""
    whole = text.removeprefix(SCHEME)
    registry, slash, rest = whole.partition("/")
    if not slash or not (registry == "localhost" or re.search("[.:A-Z]", registry)):
        registry, rest = _HUB, whole
    found = re.fullmatch(_REST, rest, re.ASCII)
    if not found or not re.fullmatch(_HOST, registry):
        raise UsageError(
            f"{quoted(text)} is not a reference to an image.",
            "Write [REGISTRY/]NAME[:TAG], with NAME in lower case, as in python:3.12.",
        )
    repository, tag, digest = found.groups("")
    registry = _HUB if registry == f"index.{_HUB}" else registry
    if registry == _HUB and "/" not in repository:
        repository = f"library/{repository}"
    if len(repository) > _MAX_REPOSITORY:
        raise UsageError(
            f"the name in {quoted(text)} is past the limit of {_MAX_REPOSITORY} characters."
        )
    return Reference(registry, repository, tag or ("" if digest else "latest"), digest)
