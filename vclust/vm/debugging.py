"""A VM's settings for work on its kernel."""

import re

from msgspec import Struct

from ..model.request import OnPanic

# The seconds until a kernel that has panicked reboots: with -1 at once, and with 0 never.
# vclust notices a reset sooner than a kernel that stays down, so `fail` reboots too.
_PANIC_SECONDS = {"fail": -1, "reboot": -1, "pause": 0}


class Debugging(Struct, frozen=True, omit_defaults=True):
    on_panic: OnPanic = ""  # empty: as its kernel chooses
    append: str = ""  # the user's arguments for its kernel
    gdb: bool = False

    def kernel_arguments(self, usual: str) -> str:
        """The kernel's command line, given the one that it would have without these settings."""
        own, separator, for_init = f"{usual} ".partition(" -- ")
        if self.on_panic:
            wanted = f"panic={_PANIC_SECONDS[self.on_panic]}"
            own, count = re.subn(r"(?<!\S)panic=\S*", wanted, own)
            own = own if count else f"{own.rstrip()} {wanted}"
        parts = (own, "nokaslr" if self.gdb else "", self.append, separator, for_init)
        return " ".join(filter(None, map(str.strip, parts)))
