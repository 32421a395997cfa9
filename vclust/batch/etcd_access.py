"""This user's way into etcd: a private one, or the site's. The first `connect` loads gRPC."""

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..config.settings import Settings
from ..keystore import keys
from ..keystore.server.private import PrivateServer
from ..model.errors import Unreachable
from ..system.directories import user_name
from ..system.files import digest
from .sudo import call_helper

if TYPE_CHECKING:
    from ..keystore.auth.credentials import UserCredentials
    from ..keystore.client import Client
    from ..keystore.connection import Credentials


class EtcdAccess:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._site = settings.batch
        self._user_credentials: UserCredentials | None = None
        self.is_site = bool(settings.batch.endpoints)
        # For calls that a command can do without. A site's allows for a frozen member.
        self.brief_seconds = 10 if self.is_site else 3

    def connect(self, timeout: float = 20) -> "Client":
        from ..keystore.client import Client
        from ..keystore.connection import Connection
        from ..keystore.endpoints import PrivateEndpoint, SiteEndpoints

        if self.is_site:
            connection = Connection(SiteEndpoints(self._site), timeout, self._credentials())
        else:
            connection = Connection(PrivateEndpoint(PrivateServer(self._settings)), timeout)
        return Client(connection, keys.receipts(user_name()))

    def keep_password(self, password: str) -> None:
        self._own_credentials().keep(password)

    def check_password_file(self) -> None:
        if self._site.auth_type == "password" and os.getuid():
            self._own_credentials().load()

    def lacks_password(self) -> bool:
        return self._site.auth_type == "password" and not self._password_file().exists()

    def _password_file(self) -> Path:
        return self._settings.state_dir / "passwords" / digest(sorted(self._site.endpoints))

    def _credentials(self) -> "Credentials | None":
        from ..keystore.auth.credentials import RootCredentials

        if self._site.auth_type == "none":
            return None
        return self._own_credentials() if os.getuid() else RootCredentials()

    def _own_credentials(self) -> "UserCredentials":
        from ..keystore.auth.credentials import UserCredentials
        from ..keystore.auth.munge import ask_broker

        if not self._user_credentials and self._site.auth_type == "munge":
            self._user_credentials = UserCredentials(
                user_name(), partial(ask_broker, self._site), None
            )
        elif not self._user_credentials:
            self._user_credentials = UserCredentials(
                user_name(), self._ask_helper, self._password_file()
            )
        return self._user_credentials

    def _ask_helper(self, rejected: bool) -> str:
        if self._site.spank_plugin:  # there is no sudo, and the helper hands it to a node agent
            if rejected:
                self._password_file().unlink(missing_ok=True)
            raise Unreachable("you have no etcd password yet; your next job brings one.")
        return str(call_helper(self._site, "init", {"rejected": rejected}).get("password", ""))
