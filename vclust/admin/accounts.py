"""`vclust admin forget`: what etcd has of an account goes, before its name is given again."""

import os
import secrets
from contextlib import closing

from ..keystore import keys
from ..keystore.auth.accounts import Accounts
from ..model.errors import UsageError
from ..model.text import quoted
from ..privileged import users
from ..privileged.trust import Trust, load_site


def forget_user(user: str) -> None:
    """Remove a user's keys, and see that their password never works again."""
    if os.geteuid():
        raise UsageError("only root can forget a user.", "Run this with sudo.")
    site, name = load_site(Trust()), keys.account_name(user)
    with closing(users.connect(site)) as store:
        accounts = Accounts(store.connection)
        if (roles := accounts.roles_of(name)) is None:
            raise UsageError(f"etcd has no account for {quoted(user)}.")
        accounts.add_role(mark := users.FORGOTTEN + secrets.token_hex(8), [], may_write=False)
        accounts.grant(name, mark)
        accounts.set_password(name, secrets.token_hex(32))
        users.forget(store, user, [role for role in roles if role.partition(":")[0] == name])
