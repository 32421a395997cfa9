"""The part of batch.yaml that root acts on: a site's etcd, its helper and its plugin."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from ..model.errors import UsageError
from ..model.text import quoted
from .files import TRUE, Text, absolute_path

_ADDRESS = re.compile(r"([A-Za-z0-9_][\w.-]{0,252}|\[[0-9A-Fa-f:.]+\])(?::(.*))?", re.ASCII)
BROKER_PORT = 2381


class BatchFile(Struct, omit_defaults=True):
    """batch.yaml as it is written."""

    type: str | None = None
    settings: dict[str, Text] = {}


class SiteSettings(Struct, frozen=True):
    type: str | None = None
    endpoints: tuple[str, ...] = ()  # HOST:PORT. With none, vclust starts a private etcd.
    tls: bool = False
    ca_cert: str | None = None
    client_cert: str | None = None
    client_key: str | None = None
    auth_type: str = "none"
    setup_helper: str | None = None
    brokers: tuple[tuple[str, int], ...] = ()
    munge_socket: str | None = None
    slurm_cluster: str = "slurm"

    @classmethod
    def from_values(cls, file: BatchFile) -> Self:
        port = parse_port(str(file.settings.get("etcd-client-port", "2379")))
        servers = (parse_address(text, port) for text in file.settings.get("etcd-servers", ()))
        fields = {
            field: read(value) if isinstance(value, str) else tuple(map(read, value))
            for key, (field, read) in _FIELDS.items()
            if (value := file.settings.get(key)) is not None
        }
        return replace(cls(file.type, tuple(f"{host}:{n}" for host, n in servers)), **fields)


def parse_port(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or not 0 < int(text) < 1 << 16:
        raise UsageError(f"{quoted(text)} is not a port from 1 to 65535.")
    return int(text)


def parse_address(text: str, default_port: int) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(text)
    if not match or "://" in text or (text.count(":") > 1 and not text.startswith("[")):
        raise UsageError(
            f"{quoted(text)} is not an address.", "Write HOST, HOST:PORT or [IPv6]:PORT."
        )
    return match[1], default_port if match[2] is None else parse_port(match[2])


def check_name(pattern: str, of_what: str, text: str) -> str:
    if not re.fullmatch(pattern, text, re.ASCII):
        raise UsageError(f"{quoted(text)} is not a {of_what}'s name.")
    return text


# For each setting its field, and what checks and converts its text.
_FIELDS: dict[str, tuple[str, Callable[[str], object]]] = {
    "etcd-protocol": ("tls", lambda text: text == "https"),
    "etcd-ca-cert": ("ca_cert", absolute_path),
    "etcd-client-cert": ("client_cert", absolute_path),
    "etcd-client-key": ("client_key", absolute_path),
    "etcd-auth-type": ("auth_type", str),
    "setup-helper": ("setup_helper", absolute_path),
    "munge-brokers": ("brokers", partial(parse_address, default_port=BROKER_PORT)),
    "munge-socket": ("munge_socket", absolute_path),
    "slurm-cluster": ("slurm_cluster", partial(check_name, r"[\w.-]{1,64}", "Slurm cluster")),
}


def check_setting(field: str, text: str) -> str:
    key = field.removeprefix("settings.")
    if key == "etcd-servers":
        parse_address(text, 1)
    elif key == "etcd-client-port":
        parse_port(text)
    elif key in _FIELDS:
        _FIELDS[key][1](text)
    return text


def check_together(file: BatchFile) -> Iterator[tuple[str, str]]:
    """Yield each field that does not go with the others, and what is wrong with it."""
    values, auth = file.settings, file.settings.get("etcd-auth-type", "none")
    has_plugin = values.get("spank-plugin") in TRUE
    if not file.type:
        yield "type", "it is missing. Write `type: local`."
    if has_plugin and file.type in ("local", "drmaa"):
        yield "settings.spank-plugin", "it needs `type: slurm`."
    of_etcd = [key for key in values if key.startswith(("etcd-", "setup-", "munge-"))]
    for key, is_needed, cause in (
        ("etcd-servers", of_etcd or has_plugin, of_etcd[0] if of_etcd else "spank-plugin"),
        ("etcd-client-key", "etcd-client-cert" in values, "etcd-client-cert"),
        ("etcd-client-cert", "etcd-client-key" in values, "etcd-client-key"),
        ("munge-brokers", auth == "munge", "munge authentication"),
        ("setup-helper", auth != "none" and file.type == "local", f"{auth} authentication"),
    ):
        if is_needed and not values.get(key):
            reason = "it is empty." if key == cause else f"it is missing, and {cause} needs it."
            yield f"settings.{key}", reason
    for_tls = [key for key in ("etcd-ca-cert", "etcd-client-cert") if key in values]
    if for_tls and values.get("etcd-protocol") != "https":  # passwords would travel in the clear
        yield "settings.etcd-protocol", f"it must be https for {for_tls[0]} to be used."
