"""Says where to get a program that the tiny guest lacks."""

import shutil

from ...guest.command import Command, Result

_NOT_FOUND = 127  # a program, its interpreter or a library
_HOSTS_PROGRAMS = "/usr/local/bin:/usr/bin:/bin"  # not $PATH, whose storage may hang
_HINT = (
    "tiny has only busybox: no bash, and no shared libraries for other programs. Use the template "
    "hostfs for the host's software, or --image for a container's"
)


def with_tiny_hint(command: Command, result: Result) -> Result:
    """Add the hint to the reason, unless the command is a name that this host lacks too."""
    if result.status != _NOT_FOUND or not command.argv:
        return result
    if "/" not in (name := command.argv[0]) and not shutil.which(name, path=_HOSTS_PROGRAMS):
        return result
    return result._replace(reason=f"{result.reason or 'exited with status 127'}; {_HINT}")
