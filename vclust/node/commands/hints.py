"""Says what to do about a command that was not found."""

import re
import shutil

from ...guest.command import NOT_STARTED, Command, Result

_NOT_FOUND = 127  # a program, its interpreter or a library
_HOSTS_PROGRAMS = "/usr/local/bin:/usr/bin:/bin"  # not $PATH, whose storage may hang
_TINY = (
    "tiny has only busybox: no bash, and no shared libraries for other programs. Use the template "
    "hostfs for the host's software, or --image for a container's"
)


def with_hint(command: Command, result: Result, is_tiny: bool) -> Result:
    """The result, with any hint added to its reason."""
    if result.status != _NOT_FOUND or not command.argv:
        return result
    name, has_begun = command.argv[0], result.outcome != NOT_STARTED
    if not has_begun and re.fullmatch(r"vm[0-9]+", name):
        hint = f"to choose that VM, write -w {name}"
    elif not has_begun and len(command.argv) == 1 and " " in name:
        hint = "for a line of the shell, write sh -c before it"
    elif is_tiny and ("/" in name or shutil.which(name, path=_HOSTS_PROGRAMS)):
        hint = _TINY
    else:
        return result
    return result._replace(reason=f"{result.reason or 'exited with status 127'}; {hint}")
