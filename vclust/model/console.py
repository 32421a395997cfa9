"""What a guest writes on its console, as vclust shows it."""

import re

from .text import printable

CONSOLE_FOLLOWS = "Its console ends with"  # in the reason for a VM's failure


def readable(data: bytes) -> str:
    """What a guest has written, as lines that are safe for a terminal."""
    data = re.sub(rb"\x1b(\[[0-9;?=]*[A-Za-z]|c)", b"", data)  # colours, cursor moves
    lines = data.decode(errors="replace").splitlines()
    return "".join(printable(line, keep="\t") + "\n" for line in lines)
