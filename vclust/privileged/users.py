"""Root's connection to the site's etcd, and each user's password for it."""

import hmac
from contextlib import closing

from ..config.batch import BatchSettings
from ..config.reading import SITE_DIR
from ..keystore import keys
from ..keystore.auth.accounts import Accounts
from ..keystore.auth.credentials import RootCredentials, UserCredentials, read_secret
from ..keystore.client import Client
from ..keystore.connection import WRONG_PASSWORD, Connection, Credentials
from ..keystore.endpoints import SiteEndpoints
from ..keystore.keys import ROOT_USER, account_name
from ..keystore.operations import get
from ..model.errors import Denied, UsageError

# Passwords are derived from this, so any host can tell a user theirs, and etcd stores none.
USER_SECRET = SITE_DIR / "user-secret"
_ETCD_SECONDS = 12


def connect(site: BatchSettings, credentials: Credentials | None = None) -> Client:
    if site.auth_type != "none":
        credentials = credentials or RootCredentials()
    connection = Connection(SiteEndpoints(site), _ETCD_SECONDS, credentials)
    return Client(connection, keys.receipts(ROOT_USER))


def is_open(site: BatchSettings) -> bool:
    """Whether etcd serves a client that gives no password."""
    with closing(Connection(SiteEndpoints(site), _ETCD_SECONDS)) as anonymous:
        return anonymous.probe()


def password_for(site: BatchSettings, client: Client, user: str, verify: bool = False) -> str:
    """Provision the user, if that is not done yet. With `verify`, mend a password that fails."""
    secret = read_secret(USER_SECRET)
    if not secret:
        raise UsageError(f"{USER_SECRET} is missing.", "Run: vclust admin init")
    password = hmac.new(secret.encode(), user.encode(), "sha256").hexdigest()
    accounts = Accounts(client.connection)
    accounts.provision(user, password)
    if verify and not _works(site, user, password):
        accounts.set_password(account_name(user), password)
    return password


def _works(site: BatchSettings, user: str, password: str) -> bool:
    with closing(connect(site, UserCredentials(user, lambda _: password, None))) as client:
        try:
            client.transact([get(keys.private(user))])
        except Denied as error:
            return WRONG_PASSWORD not in str(error)
    return True
