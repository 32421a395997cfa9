"""Booting tiny, whose agent then makes the host's own system the root."""

import os

from ...guest.command import Command
from ...guest.setup.mounts import DATA_TAG, SYSTEM_TAG
from ...model.errors import UsageError, os_errors_as
from ...model.request import Mount, is_reserved
from ...model.shell import SCHEDULERS_VARIABLES, with_bash
from .initramfs import InitramfsBoot

# They describe the caller's host, or name sockets of its.
_OF_THE_HOST = ("HOSTNAME", "DISPLAY", "SSH_AUTH_SOCK", "DBUS_SESSION_BUS_ADDRESS")
_FOR_ROOT = ("/usr/local/sbin", "/usr/sbin", "/sbin")  # without which dpkg refuses to run


class HostfsBoot(InitramfsBoot, frozen=True, tag="hostfs"):
    home: str = ""  # the caller's

    def adapt(self, command: Command) -> Command:
        env = {
            name: value
            for name, value in (command.caller_env or {}).items()
            if name not in _OF_THE_HOST and not name.startswith(SCHEDULERS_VARIABLES)
        }
        path = env.get("PATH", os.defpath).split(":")
        env["PATH"] = ":".join((*path, *(it for it in _FOR_ROOT if it not in path)))
        env["SUDO_UID"] = str(os.getuid())  # with which git lets root into that user's repositories
        return command._replace(argv=with_bash(command.argv), caller_env=env)


def hostfs_mounts(taken: list[str]) -> list[Mount]:
    """The host's root, twice, and the caller's directory, unless something is to be there."""
    mounts = [Mount("/", "", True, tag) for tag in (SYSTEM_TAG, DATA_TAG)]
    with os_errors_as(UsageError, "hostfs shares the current directory, and cannot find it"):
        here = os.getcwd()
    return mounts if here in taken or is_reserved(here) else [*mounts, Mount(here, here)]
