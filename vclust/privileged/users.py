"""Root's connection to the site's etcd, and each user's password for it."""

import hmac
from contextlib import closing

from ..config.files import SITE_DIR, read_secret
from ..config.site import SiteSettings
from ..keystore import keys
from ..keystore.auth.accounts import READERS, Accounts
from ..keystore.connection import Connection, Fault, Login, site_members
from ..keystore.faults import Rejected
from ..keystore.operations import delete, get
from ..keystore.store import Store
from ..model.errors import Denied, UsageError
from .caller import user_of

ROOT_PASSWORD = SITE_DIR / "etcd-password"
# Passwords are derived from this, so any host can tell a user theirs, and etcd stores none.
USER_SECRET = SITE_DIR / "user-secret"
FORGOTTEN = "vclust:forgotten:"  # begins an empty role, which changes the password of its user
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


def derive(*parts: str) -> str:
    """A value that only root on a host of this site can make from these words."""
    if not (secret := read_secret(USER_SECRET)):
        raise UsageError(f"{USER_SECRET} is missing.", "Run: vclust admin init")
    return hmac.new(secret.encode(), "\0".join(parts).encode(), "sha256").hexdigest()


def password_for(site: SiteSettings, store: Store, uid: int, verify: bool = False) -> str:
    """Return a user's password, making their account if need be. `verify` mends one that fails.

    Their own role names their uid. It is granted last, so having it means that all is done.
    """
    user, accounts = user_of(uid), Accounts(store.connection)
    name = keys.account_name(user)
    roles, own = accounts.roles_of(name) or [], f"{name}:{uid}"
    password = derive("password", own, *sorted(it for it in roles if it.startswith(FORGOTTEN)))
    if own not in roles:
        former = [role for role in roles if role.startswith(f"{name}:")]
        if former and store.transact([get(keys.heartbeat(user, ""), True, limit=1)]).entries:
            hint = f"An admin must give it one uid on all hosts, or run: vclust admin forget {user}"
            raise Denied(f"jobs of another uid still run under the name {user}.", hint)
        accounts.add_user(name, password, [READERS])
        if roles:  # the password is a former owner's, or from release 0.1.0
            accounts.set_password(name, password)
        if former:
            forget(store, user, former)
        accounts.add_role(own, [keys.public(user), keys.private(user)], may_write=True)
        accounts.grant(name, own)
    elif verify and not _works(site, user, password):
        accounts.set_password(name, password)
    return password


def forget(store: Store, user: str, roles: list[str]) -> None:
    """Remove the keys and the roles of whoever has had this name."""
    store.transact([delete(keys.public(user), tree=True), delete(keys.private(user), tree=True)])
    for role in roles:
        Accounts(store.connection).delete_role(role)


def _works(site: SiteSettings, user: str, password: str) -> bool:
    with closing(connect(site, lambda _: (keys.account_name(user), password))) as store:
        try:
            store.read(keys.private(user))
        except Rejected:
            return not Fault.WRONG_PASSWORD.is_in(store.connection.last_fault)
    return True
