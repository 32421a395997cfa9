"""Reads and checks the user's data, since cloud-init silently skips what it cannot read."""

import re
from collections.abc import Sequence
from pathlib import Path

from ...config.encoding import decode, read_file
from ...model.errors import UsageError
from ...model.request import Mount
from ...system.directories import user_name
from .cloud_init import UserData

MAX_USER_DATA = 4 << 20
GZIP = b"\x1f\x8b"
MIME_BEGINNINGS = ("content-type:", "mime-version:", "from nobody")
_KINDS = (
    *("#!", "#cloud-config-", "#cloud-boothook", "#include", "#part-handler", "## template:"),
    *MIME_BEGINNINGS,
)


def parse_user_data(data: str, mounts: Sequence[Mount]) -> UserData:
    """Find what normalised user-data sets, for a VM with those mounts."""
    if not re.search("hostname|fqdn|users|9p|base64|\\A\x1f\x8b", data):  # spare the imports
        return UserData(data)
    from .user_data_settings import CloudSettings

    found = CloudSettings(data.encode("latin-1"))
    tags = tuple(it.tag for it in mounts if it.tag and found.mounts(it.tag))
    return UserData(data, "", found.host_names, found.account(user_name()), tags)


def read_user_data(path: str, mounts: Sequence[Mount]) -> UserData:
    return parse_user_data(normalised(read_file(path, path, MAX_USER_DATA), path), mounts)


def normalised(data: bytes, origin: str) -> str:
    """The data in a form that cloud-init reads, with its bytes as Latin-1."""
    if data.startswith(GZIP):
        return data.decode("latin-1")
    try:
        text = decode(data)
        is_typed = text.lstrip().lower().startswith(_KINDS)
        text = text.lstrip() if is_typed else _cloud_config(text, origin)
        return text.encode().decode("latin-1")
    except ValueError:
        raise UsageError(f"{origin} is not UTF-8 text.") from None


def _cloud_config(text: str, origin: str) -> str:
    import yaml

    from ...config.document import compose

    root = compose(Path(origin), text.encode())
    if root is None:
        return ""
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{origin} is neither #cloud-config with keys, nor a script with #!.")
    return text if text.startswith("#cloud-config\n") else f"#cloud-config\n{text}"
