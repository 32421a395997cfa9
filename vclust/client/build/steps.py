"""A build as it is planned: stages, and those of their steps that change files."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ...guest.building.orders import Placement, Process, Selection, StepMount
from ...images.repository import Revision
from ...model.container import ContainerConfig

VERSION = 1  # to be raised when a step would give another result than those in the cache


class Files(NamedTuple):
    """Files of the context, or of a stage."""

    selection: Selection
    stage: "Stage | None" = None
    excluded: tuple[str, ...] = ()
    unpacks: bool = False  # the archives among them


class Heredoc(NamedTuple):
    name: str
    content: str


Source = Files | Heredoc


class Copy(NamedTuple):
    sources: tuple[Source, ...]
    placement: Placement


class MakeDirectory(NamedTuple):
    path: str
    user: str


class Run(NamedTuple):
    process: Process
    mounts: tuple[StepMount, ...] = ()
    sources: tuple[Files, ...] = ()  # of its bind mounts, in their order


class Step(NamedTuple):
    place: str  # FILE:LINE
    text: str
    action: Copy | MakeDirectory | Run

    @property
    def sources(self) -> tuple[Source, ...]:
        return () if isinstance(self.action, MakeDirectory) else self.action.sources


@dataclass(eq=False)
class Stage:
    name: str
    base: "Stage | Revision | None"  # None is scratch
    config: ContainerConfig | None  # a cloud image has none
    size: int  # of its disk
    steps: list[Step] = field(default_factory=list)
    wanted: list[tuple[Selection, Step]] = field(default_factory=list)  # by other stages' steps


def described(step: Step) -> object:
    """What a step does, apart from the files that it takes, for a key of the cache."""
    action = step.action
    return VERSION, action if isinstance(action, MakeDirectory) else action._replace(sources=())
