"""The failures that a node agent tells apart. A code is also a built-in command's exit status."""

FAILED = 1
NO_DRIVER = 3  # the kernel cannot mount a share that way
BUSY = 4  # a process keeps a share from being unmounted


class Fault(OSError):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


def code_of(error: Exception) -> int:
    return error.code if isinstance(error, Fault) else FAILED
