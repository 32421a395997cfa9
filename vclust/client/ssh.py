"""ssh to a job's VMs: their keys, and a configuration that other tools can use."""

import os
import shlex
from pathlib import Path

from ..guest.command import Command
from ..guest.setup.access import VM_NAMES
from ..jobs.record import Job
from ..model.errors import UsageError
from ..programs.catalogue import SCP, SSH
from ..programs.lookup import find_program
from ..system import spawn
from ..system.files import write_atomically
from .forward.ports import guest_addresses
from .jobs import Jobs

# sshd is deaf for a moment after it has been given a clone's key.
_SSHD_SECONDS = 60
_PLACES = ("XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME")


def connection(job: Job, rank: int, port: int, is_patient: bool) -> Command:
    """A command whose streams are a connection to that port of the VM."""
    timeout = str(_SSHD_SECONDS if is_patient else 0)
    return Command(["vclust:connect", str(port), timeout, *guest_addresses(job, rank)], {})


def configuration(jobs: Jobs, job: Job) -> Path:
    directory = jobs.directory(job)
    secret, path = directory.ssh_secret.read(), directory.ssh / "config"
    if not secret:
        raise UsageError(
            f"no VM of job {job.label} has an sshd.",
            "For a shell, use: vclust run --pty -w vm0 -- sh",
        )
    if not path.exists():
        from ..jobs.ssh_keys import CLIENT, SshKeys

        keys = SshKeys(secret, job.vm_count)
        files = {"id": keys.private(CLIENT), "known_hosts": keys.known_hosts}
        for name, text in (*files.items(), (path.name, _text(jobs, job, directory.ssh))):
            write_atomically(directory.ssh / name, os.fsencode(text), durable=False)
    return path


def command_line(program: str, jobs: Jobs, job: Job) -> list[str]:
    """ssh's or scp's arguments. A name that is no VM's fails, and leads to no other machine."""
    ssh = find_program(jobs.settings, SSH)
    start = [ssh] if program == "ssh" else [find_program(jobs.settings, SCP), "-S", ssh]
    return [*start, "-F", str(configuration(jobs, job)), "-o", f"ProxyCommand={_proxy(jobs, job)}"]


def _proxy(jobs: Jobs, job: Job) -> str:
    """ssh's ProxyCommand, which an editor may run with another environment."""
    places = {name: os.environ[name] for name in _PLACES if name in os.environ}
    variables = map("=".join, (places | jobs.settings.absolute_paths()).items())
    argv = ["env", *variables, *spawn.module("vclust"), "nc", "--patient"]
    return shlex.join([*argv, "-j", f"{job.backend}:{job.id}"]).replace("%", "%%") + " -- '%h' %p"


def _text(jobs: Jobs, job: Job, directory: Path) -> str:
    def word(text: object) -> str:
        return '"' + str(text).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'

    settings = {
        "User": word(job.user),
        "IdentityFile": word(directory / "id"),
        "IdentitiesOnly": "yes",
        "PreferredAuthentications": "publickey,password",
        "UserKnownHostsFile": word(directory / "known_hosts"),
        "GlobalKnownHostsFile": "/dev/null",
        "StrictHostKeyChecking": "yes",
        "CheckHostIP": "no",
        "UpdateHostKeys": "no",
        # The way there is private already, and newer defaults are slow in an emulated guest.
        "KexAlgorithms": "curve25519-sha256,ecdh-sha2-nistp256",
        "ProxyCommand": _proxy(jobs, job),
    }
    return f"Host {VM_NAMES}\n" + "".join(f"  {key} {value}\n" for key, value in settings.items())
