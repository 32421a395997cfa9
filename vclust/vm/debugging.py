"""A VM's settings for work on its kernel."""

from typing import Literal

from msgspec import Struct


class Debugging(Struct, frozen=True, omit_defaults=True):
    on_panic: Literal["", "fail", "reboot", "pause"] = ""  # empty: as its kernel chooses
