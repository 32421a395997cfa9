"""Keeps Python's collector of cycles out of a program's start, of which it takes a tenth."""

import gc

_OBJECTS_OF_A_START = 120_000


def put_off_collection() -> None:
    """Put the first collection off until a start is over. All others come as usual."""
    usual = gc.get_threshold()

    def restore(phase: str, facts: dict[str, int]) -> None:
        gc.set_threshold(*usual)
        gc.callbacks.remove(restore)

    gc.set_threshold(_OBJECTS_OF_A_START)
    gc.callbacks.append(restore)
