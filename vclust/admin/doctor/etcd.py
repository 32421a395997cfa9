"""etcd, and this user's way into it."""

import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from ...batch.etcd_access import EtcdAccess
from ...config.batch import BatchSettings
from ...config.settings import Settings
from ...keystore.connection import Connection, Refused, Rejected, site_members
from ...keystore.keys import GLOBAL
from ...keystore.server.private import find_etcd
from ...keystore.store import Store
from ...model.errors import Unreachable, UsageError, VclustError
from ...model.findings import FAILURE, OK, WARNING, Finding, examine
from ...system import spawn

_SECONDS = 3
_EXPIRY_DAYS = 21
_INSTALL = "Install etcd 3.4 or newer, or set VCLUST_ETCD."
_REACH = "Start it, and let this host reach its port; or correct etcd-servers in batch.yaml."
_RENEW = "As root, renew it, and name the new one with `vclust admin init`."


def check_etcd(settings: Settings, holds_jobs: bool) -> Iterator[Finding]:
    site = settings.batch
    if not site.endpoints:
        yield from examine("etcd", partial(_private, settings), _INSTALL) if holds_jobs else ()
        yield Finding("credentials", OK, "none are needed, as your etcd is private")
        return
    with ThreadPoolExecutor(8) as pool:
        members = list(pool.map(partial(_member, site), site.endpoints))
    answering = sum(it.status == OK for it in members)
    has_quorum = 2 * answering > len(members)
    yield from (it._replace(status=WARNING) if it.fix and has_quorum else it for it in members)
    for path in filter(None, (site.ca_cert, site.client_cert)):
        yield from examine("credentials", partial(_certificate, path, path == site.ca_cert), _RENEW)
    if answering:
        fix = "As root, run `vclust admin init` again"
        fix += "; start munged, and vclust-broker on its hosts." if site.brokers else "."
        yield from examine("credentials", partial(_login, settings), fix)


def _private(settings: Settings) -> str:
    path = find_etcd(settings)
    found = re.search(rb"etcd Version: ((\d+)\.(\d+)\S*)", spawn.run([path, "--version"]))
    if not found or (int(found[2]), int(found[3])) < (3, 4):
        raise UsageError(f"{path} is not etcd 3.4 or newer.")
    with closing(EtcdAccess(settings).connect()) as client:
        client.read(GLOBAL)
    return f"{path}, version {found[1].decode()}, starts and answers"


def _member(site: BatchSettings, name: str) -> Finding:
    def ask() -> str:
        endpoint = site_members(replace(site, endpoints=(name,)))
        with closing(Connection(endpoint, _SECONDS)) as connection:
            try:
                with suppress(Rejected):  # that is an answer too
                    Store(connection).read(GLOBAL)  # only a member with a leader answers
            except (Unreachable, Refused):
                cause = connection.last_fault.rpartition(": ")[2]  # the end of gRPC's long text
                raise VclustError(f"{name} does not serve ({cause})") from None
        return f"{name} answers, and has a leader"

    return examine("etcd", ask, _REACH)[0]


def _certificate(path: str, is_bundle: bool) -> Iterator[Finding]:
    """Check when a file's certificates expire: the last of a bundle, or the first of a chain."""
    from cryptography import x509

    try:
        certificates = x509.load_pem_x509_certificates(Path(path).read_bytes())
    except ValueError:
        raise UsageError(f"{path} holds no certificate.") from None
    days = (
        (max if is_bundle else min)(it.not_valid_after_utc.timestamp() for it in certificates)
        - time.time()
    ) / 86400
    if days < 0:
        yield Finding("credentials", FAILURE, f"{path} has expired", _RENEW)
    elif days < _EXPIRY_DAYS:
        yield Finding("credentials", WARNING, f"{path} expires in {days:.0f} days", _RENEW)


def _login(settings: Settings) -> str:
    access, site = EtcdAccess(settings), settings.batch
    access.check_password_file()
    if site.spank_plugin and access.lacks_password():
        return "you have no etcd password yet; your first job brings one"
    with closing(access.connect(access.brief_seconds)) as client:
        client.read(GLOBAL)
    return "etcd lets you in" + ("" if site.auth_type == "none" else f", by {site.auth_type}")
