"""The one place where a user's file is read, and its bytes become text."""

from ..model.errors import UsageError, os_errors_as


def read_file(path: str | int, name: str, limit: int) -> bytes:
    """Read a file or a descriptor of at most `limit` bytes. Errors call it `name`."""
    with os_errors_as(UsageError, f"cannot read {name}"), open(path, "rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise UsageError(f"{name} is past the limit of {limit >> 20} MiB.")
    return data


def decode(data: bytes) -> str:
    """Decode UTF-8, or what a byte order mark names. `encode` gives other bytes back unchanged.

    A file whose first line ends as on Unix keeps its carriage returns, which are then data.
    Raise ValueError if the file is cut within a UTF-16 character.
    """
    import webencodings

    try:
        text: str = webencodings.decode(data, "utf-8", errors="surrogateescape")[0]
    except UnicodeError:
        raise ValueError("is not text. Save it as UTF-8") from None
    first, newline, _ = text.partition("\n")
    if not newline:
        return text.replace("\r", "\n")
    return text.replace("\r\n", "\n") if first.endswith("\r") else text


def encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
