"""Text from users and guests, made safe for a terminal or a shell."""


def printable(text: str, keep: str = "") -> str:
    """Show control characters, other than those in `keep`, as escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def quoted(text: str) -> str:
    """Quote the user's own words for a message, cut short if they are absurdly long."""
    return repr(text if len(text) <= 80 else text[:77] + "...")
