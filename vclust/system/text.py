"""The one place where the bytes of a user's file become text."""

import io


def decode(data: bytes) -> str:
    """UTF-8, or what a byte order mark names. `encode` gives other bytes back as they were.

    A file whose first line ends as on Unix keeps its carriage returns, which are then data.
    Raise ValueError if the file is cut within a UTF-16 character.
    """
    import webencodings

    try:
        text: str = webencodings.decode(data, "utf-8", errors="surrogateescape")[0]
    except UnicodeError:
        raise ValueError("is not text. Save it as UTF-8") from None
    first, newline, _ = text.partition("\n")
    if newline and not first.endswith("\r"):
        return text
    return io.IncrementalNewlineDecoder(None, translate=True).decode(text, final=True)


def encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
