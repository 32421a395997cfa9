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
from ...keystore.connection import Connection, site_members
from ...keystore.faults import EtcdFull, Refused, Rejected
from ...keystore.keys import GLOBAL
from ...keystore.server.private import find_etcd
from ...keystore.store import Store
from ...model.errors import Unreachable, UsageError, VclustError
from ...model.findings import FAILURE, OK, WARNING, Finding, examine
from ...programs.catalogue import ETCD, FIX
from ...system import spawn
from .. import etcd_releases

_SECONDS = 3
_EXPIRY_DAYS = 21
_INSTALL = "Install etcd 3.4 or newer, or set VCLUST_ETCD."
_REACH = "Start it, and let this host reach its port; or correct etcd-servers in batch.yaml."
_FREE = (
    "As root, delete the keys that fill it; then compact, defragment and disarm the alarm with "
    "etcdctl, as doc/admin/operating.md shows."
)
_RENEW = "As root, renew it, and name the new one with `vclust admin init`."


def check_etcd(settings: Settings, holds_jobs: bool) -> Iterator[Finding]:
    site = settings.batch
    if not site.endpoints:
        yield from examine("etcd", partial(_private, settings), FIX) if holds_jobs else ()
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
        yield from (login := examine("credentials", partial(_login, settings), fix))
        if login[0].status == OK:
            serving = (it for it, seen in zip(site.endpoints, members, strict=True) if not seen.fix)
            yield from examine("etcd-safety", partial(_safety, settings, [*serving]), _REACH)
            yield from examine("etcd-space", partial(_space, settings), _REACH, WARNING)
    if holds_jobs:
        yield from examine("etcd-space", partial(_fallback, settings), FIX, WARNING)


def _private(settings: Settings) -> str:
    path = find_etcd(settings)
    found = re.search(rf"{ETCD.answer}\S*", spawn.run([path, *ETCD.probe]).decode(errors="replace"))
    if not found or tuple(map(int, found.groups())) < ETCD.oldest:
        raise UsageError(f"{path} is not etcd 3.4 or newer.", _INSTALL if settings.etcd else FIX)
    with closing(EtcdAccess(settings).connect()) as client:
        client.read(GLOBAL)
    return f"{path}, version {found[0].split()[-1]}, starts and answers"


def _member(site: BatchSettings, name: str) -> Finding:
    def ask() -> str:
        endpoint = site_members(replace(site, endpoints=(name,)))
        with closing(Connection(endpoint, _SECONDS)) as connection:
            try:
                with suppress(Rejected, EtcdFull):  # those are answers too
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
    with closing(access.connect(access.brief_seconds)) as client, suppress(EtcdFull):
        client.read(GLOBAL)
    return "etcd lets you in" + ("" if site.auth_type == "none" else f", by {site.auth_type}")


def _safety(settings: Settings, members: list[str]) -> Iterator[Finding]:
    """Check that etcd keeps users apart."""
    site = settings.batch
    if site.auth_type == "none":
        fix = "As root, run: vclust admin init --etcd-auth-type password"
        yield Finding("etcd-safety", WARNING, "anybody can read and write any key", fix)
        return
    for member in members:
        try:
            release = etcd_releases.release_of(site, member, EtcdAccess(settings).login)
        except Rejected:  # some releases tell only root, and others only those who log in
            detail = f"{member} does not tell you its release"
            yield Finding("etcd-safety", WARNING, detail, "Run `vclust doctor` as root.")
            return
        if release in site.etcd_patched:
            detail = f"{member} runs etcd {release}, which an admin has stated to be patched"
            yield Finding("etcd-safety", OK, detail)
        elif fault := etcd_releases.describe_fault(member, release):
            yield Finding("etcd-safety", FAILURE, fault, etcd_releases.UPGRADE)
        else:
            yield Finding("etcd-safety", OK, f"{member} runs etcd {release}")


def _space(settings: Settings) -> Iterator[Finding]:
    """Ask for a brief lease, which a full etcd refuses."""
    login = EtcdAccess(settings).login
    with closing(Store(Connection(site_members(settings.batch), 10, login))) as store:
        try:
            with suppress(Rejected):  # without a password, it cannot be known
                store.grant(2)
                yield Finding("etcd-space", OK, "the site's etcd has room")
        except EtcdFull:
            detail = "the site's etcd is full, so new jobs use an etcd of their own"
            yield Finding("etcd-space", WARNING, detail, _FREE)


def _fallback(settings: Settings) -> str:
    try:
        return f"should the site's etcd fill up, jobs here use {find_etcd(settings)}"
    except VclustError:
        raise UsageError("there is no etcd here, for jobs to use if the site's is full.") from None
