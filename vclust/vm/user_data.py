"""The user's data for cloud-init, which would skip without a word what it cannot read."""

import codecs
from pathlib import Path

from ..model.errors import UsageError

MAX_USER_DATA = 4 << 20
GZIP = b"\x1f\x8b"
MIME_BEGINNINGS = ("content-type:", "mime-version:", "from nobody")
_KINDS = (
    *("#!", "#cloud-config-", "#cloud-boothook", "#include", "#part-handler", "## template:"),
    *MIME_BEGINNINGS,
)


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
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeError:
        raise UsageError(f"{origin} is not UTF-8 text.") from None
    text = text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")
    if text.lstrip().lower().startswith(_KINDS):
        return text.lstrip().encode().decode("latin-1")
    return _cloud_config(text, origin).encode().decode("latin-1")


def _cloud_config(text: str, origin: str) -> str:
    import yaml

    from ..config.document import compose, is_null

    root = compose(Path(origin), text.encode())
    if root is None or is_null(root):
        return ""
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{origin} is neither #cloud-config with keys, nor a script with #!.")
    return text if text.startswith("#cloud-config\n") else f"#cloud-config\n{text}"
