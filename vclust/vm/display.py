"""Whether a VM has a screen to show, and QEMU's VNC server for it.

The server listens nowhere. The node agent hands it the connection of each viewer.
"""

import re

from ..model.errors import UsageError
from .devices import Video
from .qemu.binary import Qemu
from .qemu.options import Options
from .spec import VmSpec

_CARD = r"device \S*(vga|qxl|display|ramfb|virtio-gpu)"
_OWN_CARD = re.compile(rf"(?i)(^| )--?(vga (?!none\b)|{_CARD})")
CHOOSES_VIDEO = re.compile(rf"(?i)(^| )--?(vga|{_CARD})")  # a card, or with `-vga none` no card
_OWN_SERVER = re.compile(r"(^| )--?(vnc |display vnc)")


def display_arguments(qemu: Qemu, spec: VmSpec) -> Options:
    yield "-display", "none"
    has_own_server = _OWN_SERVER.search(" ".join(spec.qemu.custom_args))
    if _has_card(spec) and qemu.has_vnc and spec.display != "none" and not has_own_server:
        yield "-vnc", "none,share=ignore"  # no viewer can throw the others out


def display_refusal(qemu: Qemu, spec: VmSpec) -> UsageError | None:
    """Why a spec that is laid out has no screen for a viewer, if so."""
    name, other = spec.name, "`vclust console` needs no screen."
    if spec.display == "none":
        return UsageError(f"the template {name} says `remote-display: none`.", other)
    if not qemu.has_vnc:
        return UsageError(
            f"{name} has no screen to show, as {qemu.path} lacks VNC or its keymaps.",
            f"Set VCLUST_QEMU to one that has them. {other}",
        )
    if _has_card(spec):
        return None
    if not qemu.has_video:
        return UsageError(
            f"{name} has no screen, as {qemu.path} lacks the VGA card or its BIOS.",
            f"Install those, or add another card with `custom-args`. {other}",
        )
    return UsageError(
        f"{name} has no video card.",
        "Start it from a template with `remote-display: vnc`, and without `-vga none` in its "
        f"`custom-args`. {other}",
    )


def _has_card(spec: VmSpec) -> bool:
    return bool(spec.all(Video) or _OWN_CARD.search(" ".join(spec.qemu.custom_args)))
