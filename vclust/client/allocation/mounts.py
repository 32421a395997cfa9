"""What `--mount` means, where that depends on the caller's directory."""

import os
import re

from ...model.errors import UsageError
from ...model.request import Mount, mount_point, parse_mount
from ...model.text import quoted
from ...system.debug_log import ignored


def mount_of(text: str) -> Mount:
    """Read `HOST[:GUEST][:ro]`. A single path is the same in the guest."""
    if not (single := re.fullmatch(r"([^:]+)(?::(ro|rw))?", text)):
        return parse_mount(text)
    path = os.path.expanduser(single[1])
    if re.match(r"[\w-]+=", path) and not os.path.exists(path):
        raise UsageError(
            f"{quoted(text)} is not a mount.", "In place of pcocc's TAG=PATH, write PATH:GUEST."
        )
    return Mount(path, mount_point(_as_the_shell_has_it(path)), single[2] == "ro")


def _as_the_shell_has_it(path: str) -> str:
    """The absolute path, with any links that $PWD has, so that `$PWD` names it in the guest too."""
    through_links = os.path.normpath(os.path.join(os.environ.get("PWD", ""), path))
    with ignored(OSError):
        if os.path.isabs(through_links) and os.path.samefile(through_links, path):
            return through_links
    return os.path.realpath(path)
