"""Works out the stages that a target needs, and all that can be known of them without a VM."""

import re
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from ...guest.programs import GUEST_PATH
from ...images.repository import Revision
from ...model.container import ROOT_SIZE, ContainerConfig
from ...model.errors import UsageError, nearest
from ...model.report import blamed_on
from ...model.text import quoted
from . import cloud
from .actions import copy_of, run_of
from .configuration import Scope, check_size
from .dockerfile import Dockerfile, Instruction, instructions
from .steps import Files, MakeDirectory, Stage, Step

MAX_STEPS = 200  # that change files, in a stage and those that it is based on
MAX_STAGES = 200
_PLATFORM = {"PLATFORM": "linux/amd64", "OS": "linux", "ARCH": "amd64", "VARIANT": ""}
AUTOMATIC = {side + key: it for side in ("BUILD", "TARGET") for key, it in _PLATFORM.items()}
_FITTING = r"(linux/)?(amd64|x86[_-]64)(/v[1-4])?|linux|"
_ONLY_FOR_CONTAINERS = ("CMD", "ENTRYPOINT", "HEALTHCHECK", "STOPSIGNAL", "VOLUME", "ONBUILD")


class Planner:
    """`given` has the values of --build-arg."""

    def __init__(
        self, file: Dockerfile, given: Mapping[str, str], find_image: Callable[[str], Revision]
    ) -> None:
        self._file = file
        self._given = given
        self._find_image = find_image
        self._globals = {name: given.get(name, value) for name, value in AUTOMATIC.items()}
        self._planned: dict[int, tuple[Stage, Scope]] = {}  # by their indexes in the file
        self._images: dict[str, Stage] = {}  # those that are only copied from
        self._stages: list[Stage] = []

    def plan(self, target: str) -> list[Stage]:
        """Each stage comes after those that it needs, so the target is the last."""
        names = [stage.name for stage in self._file.stages]
        if len(names) > MAX_STAGES:
            raise UsageError(f"{len(names)} stages are past the limit of {MAX_STAGES}.")
        if target and target.lower() not in names:
            hint = nearest(target, filter(None, names)) if any(names) else ""
            raise UsageError(f"there is no stage {quoted(target)}.", hint)
        index = names.index(target.lower()) if target else len(names) - 1
        self._globals["TARGETSTAGE"] = names[index] or "default"
        for it in self._file.arguments:
            with blamed_on(it.place):
                self._declare(it, self._globals, self._globals)
        waiting = [index]
        while waiting:
            try:
                self._plan_stage(waiting[-1])
                waiting.pop()
            except _Needs as needs:
                waiting.append(needs.index)
        if not (last := self._stages[-1]).config:
            cloud.finish(last, self._file.stages[index].start.place)
        return self._stages

    def _declare(self, it: Instruction, into: dict[str, str], seen: Mapping[str, str]) -> None:
        for word in it.words:
            name, equals, default = word.partition("=")
            if not name:
                raise UsageError("a name in ARG is empty.")
            if name in self._given:
                into[name] = self._given[name]
            elif equals:
                into[name] = it.expand(default, {**into, **seen})
            elif name in self._globals:
                into[name] = self._globals[name]
            check_size(into)

    def _plan_stage(self, index: int) -> None:
        text = self._file.stages[index]
        with blamed_on(text.start.place):
            base, scope, is_cloud = self._base(text.start, index)
        size = base.size if base else ROOT_SIZE
        stage = Stage(text.name or f"stage-{index}", base, None if is_cloud else scope.config, size)
        place, triggers = f"{text.start.place}: its ONBUILD", scope.config.on_build
        first = [it for line in triggers for it in instructions(line, place, is_trigger=True)]
        scope.config, room = replace(scope.config, on_build=()), MAX_STEPS - _depth(base)
        for it in (*first, *text.instructions):
            with blamed_on(it.place):
                self._apply(it, stage, scope, index)
                if len(stage.steps) > room:
                    raise UsageError(f"the steps are past the limit of {MAX_STEPS}.")
        if is_cloud:
            cloud.begin(stage, text.start.place)
        else:
            stage.config = scope.config
        for step in stage.steps:
            for source in step.sources:
                if isinstance(source, Files) and source.stage:
                    source.stage.wanted.append((source.selection, step))
        self._planned[index] = stage, scope
        self._stages.append(stage)

    def _base(self, start: Instruction, index: int) -> tuple[Stage | Revision | None, Scope, bool]:
        """What a stage starts from, and whether that is a cloud image."""
        platform = start.expand(start.flag("platform"), self._globals)
        if not re.fullmatch(_FITTING, platform.lower()):
            raise UsageError(f"vclust's VMs are linux/amd64, not {quoted(platform)}.")
        if not (reference := start.expand(start.words[0], self._globals)):
            raise UsageError(f"{start.words[0]} is empty.", "Set it with an ARG before any FROM.")
        names = [stage.name for stage in self._file.stages[:index]]
        if reference.lower() in names:
            stage, scope = self._earlier(names.index(reference.lower()))
            return stage, Scope(scope.config, dict(scope.arguments)), not stage.config
        revision = None if reference == "scratch" else self._image(reference)
        config = (revision and revision.container) or ContainerConfig()
        if not any(entry.startswith("PATH=") for entry in config.env):
            config = replace(config, env=(*config.env, f"PATH={GUEST_PATH}"))
        return revision, Scope(config), bool(revision and not revision.container)

    def _apply(self, it: Instruction, stage: Stage, scope: Scope, index: int) -> None:
        def find_stage(reference: str) -> Stage:
            return self._source(reference, index)

        if it.name in _ONLY_FOR_CONTAINERS and not stage.config:
            raise UsageError(
                f"{it.name} means nothing in a cloud image, which boots its own init.",
                "Enable a service in a RUN step.",
            )
        if it.name == "ARG":
            self._declare(it, scope.arguments, scope.variables)
        elif it.name == "RUN":
            stage.steps.append(Step(it.place, it.text, run_of(it, scope, find_stage)))
        elif it.name in ("COPY", "ADD"):
            stage.steps.append(Step(it.place, it.text, copy_of(it, scope, find_stage)))
        else:
            scope.apply(it)
        if it.name == "WORKDIR" and scope.config.workdir != "/":
            action = MakeDirectory(scope.config.workdir, scope.config.user)
            stage.steps.append(Step(it.place, it.text, action))

    def _source(self, reference: str, index: int) -> Stage:
        """What --from means in the stage of that index: a stage's name or index, or an image."""
        names = [stage.name for stage in self._file.stages]
        is_index = re.fullmatch("[0-9]{1,9}", reference)
        if is_index or reference.lower() in names:
            if (other := int(reference) if is_index else names.index(reference.lower())) >= index:
                raise UsageError(f"there is no stage {quoted(reference)} before this one.")
            return self._earlier(other)[0]
        if reference not in self._images:
            revision = self._image(reference)
            self._images[reference] = Stage(reference, revision, revision.container, revision.size)
            self._stages.append(self._images[reference])
        return self._images[reference]

    def _earlier(self, index: int) -> tuple[Stage, Scope]:
        if index not in self._planned:
            raise _Needs(index)
        return self._planned[index]

    def _image(self, reference: str) -> Revision:
        if not (revision := self._find_image(reference)).layers:
            raise UsageError(f"{revision.name} has no disk to build on.")
        return revision


class _Needs(Exception):
    """An earlier stage must be planned first. A call would put this stage's place in its errors."""

    def __init__(self, index: int) -> None:
        self.index = index


def _depth(base: Stage | Revision | None) -> int:
    return len(base.steps) + _depth(base.base) if isinstance(base, Stage) else 0
