"""Text from users and guests, made safe for a terminal or a shell."""

import re

CONSOLE_FOLLOWS = "Its console ends with"  # in the reason for a VM's failure


def printable(text: str, keep: str = "") -> str:
    """Show control characters, other than those in `keep`, as escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def readable(data: bytes) -> str:
    """What a guest has written, as lines that are safe for a terminal."""
    data = re.sub(rb"\x1b(\[[0-9;?=]*[A-Za-z]|c)", b"", data)  # colours, cursor moves
    lines = data.decode(errors="replace").splitlines()
    return "".join(printable(line, keep="\t") + "\n" for line in lines)


def quoted(text: str) -> str:
    """Quote the user's own words for a message, cut short if they are absurdly long."""
    return repr(text if len(text) <= 80 else text[:77] + "...")
