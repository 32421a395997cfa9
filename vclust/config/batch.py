"""batch.yaml: the backend, and a site's etcd and root helper."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from ..model.errors import UsageError
from ..model.text import quoted
from .grid import READERS, GridSettings
from .reading import absolute_path

_PATHS = ("etcd-ca-cert", "etcd-client-cert", "etcd-client-key", "setup-helper", "munge-socket")
_ADDRESS = re.compile(r"([A-Za-z0-9_][\w.-]{0,252}|\[[0-9A-Fa-f:.]+\])(?::(.*))?", re.ASCII)
BROKER_PORT = 2381
TRUE = ("true", "True", "TRUE", "yes")


class BatchSettings(Struct, frozen=True):
    type: str | None = None
    endpoints: tuple[str, ...] = ()  # HOST:PORT. With none, vclust starts a private etcd.
    tls: bool = False
    ca_cert: str | None = None
    client_cert: str | None = None
    client_key: str | None = None
    auth_type: str = "none"
    batch_args: tuple[str, ...] = ()
    setup_helper: str | None = None
    brokers: tuple[tuple[str, int], ...] = ()
    munge_socket: str | None = None
    sudo_group: str | None = None
    compaction: bool = True
    spank_plugin: bool = False
    slurm_cluster: str = "slurm"
    grid: GridSettings = GridSettings()

    @classmethod
    def from_values(cls, document: dict[str, Any]) -> "BatchSettings":
        values = document.get("settings", {})
        port = parse_port(values.get("etcd-client-port", "2379"))
        servers = (parse_address(text, port) for text in values.get("etcd-servers", ()))
        paths = {key: absolute_path(values[key]) for key in _PATHS if key in values}
        return cls(
            type=document.get("type"),
            endpoints=tuple(f"{host}:{number}" for host, number in servers),
            tls=values.get("etcd-protocol") == "https",
            ca_cert=paths.get("etcd-ca-cert"),
            client_cert=paths.get("etcd-client-cert"),
            client_key=paths.get("etcd-client-key"),
            auth_type=values.get("etcd-auth-type", "none"),
            batch_args=tuple(values.get("batch-args", ())),
            setup_helper=paths.get("setup-helper"),
            brokers=tuple(parse_address(t, BROKER_PORT) for t in values.get("munge-brokers", ())),
            munge_socket=paths.get("munge-socket"),
            sudo_group=values.get("sudo-group"),
            compaction=values.get("etcd-compaction") != "none",
            spank_plugin=values.get("spank-plugin") in TRUE,
            slurm_cluster=values.get("slurm-cluster", "slurm"),
            grid=GridSettings.from_values(values),
        )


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


def parse_batch(path: Path, text: bytes, complete: bool = True) -> dict[str, Any]:
    from .document import parse_document

    return parse_document(path, text, "batch", _check, _cross_check if complete else lambda _: ())


def _check(name: str, value: str) -> None:
    key = name.removeprefix("settings.")
    if key in _PATHS:
        absolute_path(value)
    elif key in ("etcd-servers", "munge-brokers"):
        parse_address(value, 1)
    elif key == "sudo-group" and not re.fullmatch(r"\w[\w.-]*", value, re.ASCII):
        raise UsageError(f"{quoted(value)} is not a group's name.")
    elif key == "slurm-cluster" and not re.fullmatch(r"[\w.-]{1,64}", value, re.ASCII):
        raise UsageError(f"{quoted(value)} is not a Slurm cluster's name.")
    elif key == "etcd-client-port":
        parse_port(value)
    elif key in READERS:
        READERS[key](value)


def _cross_check(document: dict[str, Any]) -> Iterator[tuple[str, str]]:
    values = document.get("settings", {})
    auth = values.get("etcd-auth-type", "none")
    if "type" not in document:
        yield "type", "it is missing. Write `type: local`."
    needs = [
        ("etcd-servers", key) for key in values if key.startswith(("etcd-", "setup-", "munge-"))
    ][:1]
    needs += [("etcd-client-key", "etcd-client-cert")] * ("etcd-client-cert" in values)
    needs += [("etcd-client-cert", "etcd-client-key")] * ("etcd-client-key" in values)
    needs += [("munge-brokers", "munge authentication")] * (auth == "munge")
    if values.get("spank-plugin") in TRUE:
        needs += [("etcd-servers", "spank-plugin")] * (not needs)
        if document.get("type") in ("local", "drmaa"):
            yield "settings.spank-plugin", "it needs `type: slurm`."
    if auth != "none" and document.get("type") == "local":
        needs.append(("setup-helper", f"{auth} authentication"))
    for key, cause in needs:
        if not values.get(key):
            reason = "it is empty." if key == cause else f"it is missing, and {cause} needs it."
            yield f"settings.{key}", reason
    for key in ("etcd-ca-cert", "etcd-client-cert"):
        if key in values and values.get("etcd-protocol") != "https":
            yield "settings.etcd-protocol", f"it must be https for {key} to be used."
            break
