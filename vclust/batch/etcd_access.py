"""This user's way into etcd: a private one, the site's, or a job's own. It loads gRPC late."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ..config.files import read_secret
from ..config.settings import Settings
from ..jobs.directory import JobDirectory
from ..jobs.record import Job
from ..keystore import keys
from ..keystore.faults import EtcdAway
from ..keystore.server.private import PrivateServer
from ..system.directories import user_name
from ..system.files import digest, refresh, write_atomically
from ..system.privacy import make_private

if TYPE_CHECKING:
    from ..keystore.client import Client
    from ..keystore.connection import Login


class EtcdAccess:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._site = settings.batch
        self._password: str | None = None
        self.is_site = bool(settings.batch.endpoints)
        # For calls that a command can do without. A site's allows for a frozen member.
        self.brief_seconds = 10 if self.is_site else 3

    def connect(self, timeout: float | None = None, job: Job | None = None) -> "Client":
        """Connect to a job's etcd, or without a job to the one that lists them all."""
        from ..keystore.client import Client, UserConnection
        from ..keystore.connection import Members, site_members
        from ..keystore.endpoints import JobEndpoint, PrivateEndpoint

        timeout = timeout or max(20, self._settings.boot_timeout / 3)
        is_scheduled, login = job and job.is_scheduled, None
        hosts = job and is_scheduled and job.has_directory and JobDirectory.of(job).endpoints.read()
        if job and hosts and hosts[0].etcd_port:
            members: Members = JobEndpoint(hosts[0].address, hosts[0].etcd_port, Path(job.job_dir))
        elif is_scheduled and not self._site.spank_plugin:
            raise EtcdAway("the job's etcd has not started yet.")
        elif self.is_site and not (job and job.has_own_etcd):
            members = site_members(self._site)
            login = None if self._site.auth_type == "none" else self._login
        else:
            members = PrivateEndpoint(PrivateServer(self._settings))
        return Client(UserConnection(members, timeout, login), user_name())

    @property
    def login(self) -> "Login | None":
        """How this user logs in to the site's etcd, if they can yet."""
        is_waiting = self._site.spank_plugin and self.lacks_password() and os.getuid()
        return None if is_waiting or self._site.auth_type == "none" else self._login

    def as_registered(self, job: Job) -> Job:
        """The job under its id in etcd, which has local jobs and other Slurm clusters' too."""
        if not job.is_scheduled:
            return job
        return replace(job, id=f"{job.scheduler.number or job.id}@{self._site.slurm_cluster}")

    def keep_password(self, password: str) -> None:
        """Remember the password, and store it unless a munge broker can give it again."""
        if self._site.auth_type != "munge" and password != (
            self._password or read_secret(self._file)
        ):
            make_private(self._file.parent, "Set XDG_STATE_HOME to a place that can be private.")
            write_atomically(self._file, f"{password}\n".encode())
        self._password = password

    def check_password_file(self) -> None:
        """Read the stored password, if there is one. Refuse a file that others can read."""
        if self._site.auth_type == "password" and os.getuid():
            self._password = self._password or read_secret(self._file)

    def lacks_password(self) -> bool:
        return self._site.auth_type == "password" and not self._file.exists()

    @property
    def _file(self) -> Path:
        return self._settings.state_dir / "passwords" / digest(sorted(self._site.endpoints))

    def _login(self, rejected: bool) -> tuple[str, str]:
        if not os.getuid():
            from ..privileged.users import root_login

            return root_login(rejected)
        self.check_password_file()
        if rejected and self._site.auth_type == "password":  # a job may have brought another
            refresh(self._file.parent)
            tried, self._password = self._password, read_secret(self._file) or self._password
            rejected = tried == self._password
        if rejected or not self._password:
            self.keep_password(self._ask_root(rejected))
        return keys.account_name(user_name()), self._password or ""

    def _ask_root(self, rejected: bool) -> str:
        from ..keystore.auth.broker_client import ask_broker
        from . import sudo

        if self._site.auth_type == "munge":
            return ask_broker(self._site, rejected)
        if self._site.spank_plugin:  # there is no sudo, and the helper hands it to a node agent
            if rejected:
                self._file.unlink(missing_ok=True)
            raise EtcdAway("you have no etcd password yet; your next job brings one.")
        return sudo.init(self._site, rejected).password or ""
