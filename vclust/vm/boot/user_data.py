"""The user's data for cloud-init, which would skip without a word what it cannot read."""

import re
from pathlib import Path

from ...model.errors import UsageError
from ...system.directories import user_name
from ...system.text import decode
from ..spec import VmSpec

MAX_USER_DATA = 4 << 20
GZIP = b"\x1f\x8b"
MIME_BEGINNINGS = ("content-type:", "mime-version:", "from nobody")
_KINDS = (
    *("#!", "#cloud-config-", "#cloud-boothook", "#include", "#part-handler", "## template:"),
    *MIME_BEGINNINGS,
)


def with_user_data(design: VmSpec, data: str) -> VmSpec:
    """`data` is normalised. The design has its mounts already."""
    if not re.search("hostname|fqdn|users|9p|base64|\\A\x1f\x8b", data):  # spare the imports
        return design._replace(user_data=data)
    from .user_data_settings import Wishes

    wishes = Wishes(data.encode("latin-1"))
    tags = tuple(it.tag for it in design.mounts if it.tag and wishes.mounts(it.tag))
    design = design._replace(user_data=data, host_names=wishes.host_names, self_mounted=tags)
    return design._replace(account=wishes.account(user_name()))


def with_own_user_data(design: VmSpec) -> VmSpec:
    """For a rank whose user-data is in a file of its own."""
    return with_user_data(design, read_user_data(design.user_data_file))


def read_user_data(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return normalised(file.read(MAX_USER_DATA + 1), path)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None


def normalised(data: bytes, origin: str) -> str:
    """As a design holds it."""
    if len(data) > MAX_USER_DATA:
        raise UsageError(f"{origin} is past the limit of {MAX_USER_DATA >> 20} MiB.")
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

    from ...config.document import compose, is_null

    root = compose(Path(origin), text.encode())
    if root is None or is_null(root):
        return ""
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{origin} is neither #cloud-config with keys, nor a script with #!.")
    return text if text.startswith("#cloud-config\n") else f"#cloud-config\n{text}"
