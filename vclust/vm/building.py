"""The VM of an image's build: tiny, with a way out, and with the image as a disk to work on."""

from msgspec.structs import asdict, replace

from ..config.settings import Settings
from ..model.errors import UsageError
from ..model.request import Request
from .boot.container import ContainerBoot
from .boot.initramfs import InitramfsBoot
from .devices import NatCard, SpareRoot
from .spec import VmSpec


def for_building(tiny: VmSpec, request: Request, settings: Settings) -> VmSpec:
    if not tiny.all(SpareRoot):
        raise UsageError("the image tiny is too old to build with.", "Export tiny again.")
    assert isinstance(tiny.boot, InitramfsBoot) and request.built_disk
    layers, size = request.built_disk
    boot = ContainerBoot(**asdict(tiny.boot), layers=layers, disk_size=size, is_entered=False)
    spec = replace(tiny, boot=boot).with_each(SpareRoot, lambda it: replace(it, content="layers"))
    wanted = "passt" if settings.nat else ""
    return spec.with_each(NatCard, lambda card: replace(card, wanted=wanted, kind=""))
