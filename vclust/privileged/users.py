"""Root's connection to the site's etcd, and each user's password for it."""

import hmac
from contextlib import closing

from ..config.files import SITE_DIR, read_secret
from ..config.site import SiteSettings
from ..keystore import keys
from ..keystore.auth.accounts import Accounts
from ..keystore.connection import Connection, Fault, Login, Rejected, site_members
from ..keystore.store import Store
from ..model.errors import Denied, UsageError

ROOT_PASSWORD = SITE_DIR / "etcd-password"
# Passwords are derived from this, so any host can tell a user theirs, and etcd stores none.
USER_SECRET = SITE_DIR / "user-secret"
_ETCD_SECONDS = 12


def root_login(rejected: bool, password: str | None = None) -> tuple[str, str]:
    password = password or read_secret(ROOT_PASSWORD)
    if not password:
        raise UsageError(f"{ROOT_PASSWORD} is missing.", "Run: vclust admin init")
    if rejected:
        raise Denied("etcd refused root's password.", f"Put the right one in {ROOT_PASSWORD}.")
    return keys.ROOT_USER, password


def connect(site: SiteSettings, login: Login | None = root_login) -> Store:
    login = None if site.auth_type == "none" else login
    return Store(Connection(site_members(site), _ETCD_SECONDS, login))


def password_for(site: SiteSettings, store: Store, user: str, verify: bool = False) -> str:
    """Return a user's password, making their account if need be. `verify` mends one that fails."""
    secret = read_secret(USER_SECRET)
    if not secret:
        raise UsageError(f"{USER_SECRET} is missing.", "Run: vclust admin init")
    password = hmac.new(secret.encode(), user.encode(), "sha256").hexdigest()
    accounts = Accounts(store.connection)
    accounts.provision(user, password)
    if verify and not _works(site, user, password):
        accounts.set_password(keys.account_name(user), password)
    return password


def _works(site: SiteSettings, user: str, password: str) -> bool:
    with closing(connect(site, lambda _: (keys.account_name(user), password))) as store:
        try:
            store.read(keys.private(user))
        except Rejected:
            return not Fault.WRONG_PASSWORD.is_in(store.connection.last_fault)
    return True
