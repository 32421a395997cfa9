"""Booting tiny, whose agent then makes a container image's disk the root."""

from collections.abc import Callable
from typing import ClassVar, Self

from msgspec.structs import replace

from ...guest.command import Command
from ...model.container import ROOT_SIZE, ContainerConfig
from ..qemu.options import Options, layer_nodes
from .initramfs import InitramfsBoot


class ContainerBoot(InitramfsBoot, frozen=True, tag="container"):
    needs_static_tools: ClassVar[bool] = True

    layers: tuple[str, ...] = ()  # from the base up
    image: str = ""  # the name that `save` adds a revision to
    config: ContainerConfig = ContainerConfig()
    disk_size: int = ROOT_SIZE
    is_entered: bool = True  # else the agent stays in tiny, and leaves the disk to a build

    @property
    def files(self) -> list[str]:
        return [*super().files, *self.layers]

    def with_files(self, change: Callable[[str], str]) -> Self:
        return replace(super().with_files(change), layers=tuple(map(change, self.layers)))

    def arguments(self, is_emulated: bool) -> Options:
        yield from super().arguments(is_emulated)
        yield from layer_nodes(self.layers)

    def adapt(self, command: Command) -> Command:
        user, _, group = self.config.user.partition(":")
        return command._replace(
            user=command.user or f"{user or 0}:{group}",
            caller_env=dict(entry.partition("=")[::2] for entry in self.config.env),
            caller_cwd="/" + self.config.workdir.lstrip("/"),
        )
