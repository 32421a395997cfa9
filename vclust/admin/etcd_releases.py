"""Which releases of etcd keep a site's users apart."""

import re
from contextlib import closing

from msgspec.structs import replace

from ..config.site import SiteSettings
from ..keystore.connection import Connection, Login, site_members
from ..keystore.operations import rpc

# Each lets a user get round etcd's permissions.
ADVISORIES = "GHSA-rfx7-8w68-q57q, GHSA-x35m-3gp4-4fh5, GHSA-q8m4-xhhv-38mg and GHSA-xg4h-6gfc-h4m8"
UPGRADE = (
    "Upgrade etcd to at least 3.5.36, 3.6.14 or 3.7.1. If your build has these fixes, say so as "
    "root: vclust admin init --etcd-is-patched"
)
_FIRST_FIXED = {(3, 5): 33, (3, 6): 14, (3, 7): 1}
_SECONDS = 10


def release_of(site: SiteSettings, member: str, login: Login | None) -> str:
    """Ask one member for its release, such as 3.5.16."""
    members = site_members(replace(site, endpoints=(member,)))
    with closing(Connection(members, _SECONDS, login)) as connection:
        return str(connection.call(rpc.MaintenanceStub, "Status", rpc.StatusRequest()).version)


def has_advisories(release: str) -> bool:
    """Whether a release lacks any of the fixes. One that cannot be told apart is taken to."""
    found = re.match(r"([0-9]{1,4})\.([0-9]{1,4})\.([0-9]{1,4})", release)
    if not found:
        return True
    major, minor, patch = map(int, found.groups())
    return (major, minor) < min(_FIRST_FIXED) or patch < _FIRST_FIXED.get((major, minor), 0)


def is_open_when_full(release: str) -> bool:
    """Whether a release that has the fixes still skips permissions while it is out of space."""
    return bool(re.match(r"3\.5\.3[345]\b", release))


def describe_fault(member: str, release: str) -> str | None:
    """How users can get round the permissions of a member with that release, if they can."""
    runs = f"{member} runs etcd {release}"
    if has_advisories(release):
        return f"{runs}, where users can get round permissions ({ADVISORIES})"
    if is_open_when_full(release):
        return f"{runs}, which skips permissions once any user has filled it"
    return None
