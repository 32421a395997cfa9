"""Text from users and guests, made safe for a terminal or a shell."""

import codecs


def printable(text: str, keep: str = "") -> str:
    """Show control characters, other than those in `keep`, as escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def quoted(text: str) -> str:
    """The user's own words in a message, cut short if they are absurdly long."""
    return repr(text if len(text) <= 80 else text[:77] + "...")


def narrowed(data: bytes) -> bytes:
    """UTF-16, as Windows saves it, becomes UTF-8. All else stays as it is."""
    if not data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data
    try:
        return data.decode("utf-16").encode()
    except UnicodeError:
        raise ValueError("is not text") from None
