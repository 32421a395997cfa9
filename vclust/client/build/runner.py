"""Takes each step of a plan from the cache, or else runs it. A VM starts only for the latter."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING

from ...config.settings import Settings
from ...guest.building.orders import Selection
from ...images import blobs
from ...images.build_cache import BuildCache
from ...images.repository import Images, Revision, reading
from ...model.errors import VclustError
from ...model.report import blamed_on
from ...model.text import printable
from ...system.debug_log import ignored
from ...system.files import digest
from .inputs import Inputs
from .options import Options, StepFailed
from .progress import StepCounter
from .steps import Copy, MakeDirectory, Run, Source, Stage, Step, described

if TYPE_CHECKING:
    from .machine import Machine

_MAX_HEADING = 200


class Runner:
    """All the files that it gets or makes are in `work`, where no clean-up of the cache reaches."""

    def __init__(
        self,
        settings: Settings,
        inputs: Inputs,
        work: Path,
        reporter: StepCounter,
        options: Options,
        uses_cache: bool,
        proxies: Sequence[str],
    ) -> None:
        self._settings = settings
        self._inputs = inputs
        self._work = work
        self._reporter = reporter
        self._options = options
        self._uses_cache = uses_cache
        self._proxies = proxies  # variables for RUN that are no part of the image
        self._cache = BuildCache(settings)
        self._machine: Machine | None = None
        self._renewed: set[str] = set()  # the cache mounts that this build has stored
        self._layers: dict[Stage, list[Path]] = {}
        self.near = [*Images(settings).own.directories(), self._cache.files]

    def run(self, stages: list[Stage]) -> list[Path]:
        """Return the layers of the last."""
        try:
            for stage in stages:
                with reading(stage.base if isinstance(stage.base, Revision) else None):
                    self._layers[stage] = self._run_stage(stage)
            self._keep_caches()
        except StepFailed:
            with ignored(VclustError):
                self._keep_caches()
            raise
        finally:
            if self._machine:
                self._machine.close()
        return self._layers[stages[-1]]

    def _run_stage(self, stage: Stage) -> list[Path]:
        layers = self._base_layers(stage)
        for number, step in enumerate(stage.steps, 1):
            self._reporter.begin_step(_short(step))
            with _blaming(step):
                checksums = [*map(self._inputs.checksum, step.sources)]
                key = digest(_names(layers), described(step), checksums)
                found = self._cached(key)
                heading = f"[{stage.name} {number}/{len(stage.steps)}] {_short(step)}"
                self._log(f"{heading} (cached)" if found else heading)
                if not found:
                    self._perform(step, machine := self._machine_at(stage, layers))
                    self._cache.put(key, found := machine.save(self._work, self.near))
            layers = found
            self._reporter.end_step()
        for selection, step in stage.wanted:
            with _blaming(step):
                self._inputs.sent[stage, selection] = self._fetch(stage, layers, selection)
        return layers

    def _base_layers(self, stage: Stage) -> list[Path]:
        if isinstance(stage.base, Stage):
            return self._layers[stage.base]
        if stage.base:
            return [*map(Path, stage.base.layers)]
        if not (found := self._cache.get("scratch", self._work)):
            from ...images.filesystem.ext4 import Ext4Writer
            from ...images.filesystem.tree import directory

            with (self._work / "new").open("wb") as file:
                Ext4Writer(file, stage.size).finish(directory())
            self._cache.put("scratch", found := [self._seal("qcow2")])
        return found

    def _perform(self, step: Step, machine: "Machine") -> None:
        match step.action:
            case MakeDirectory(path, user):
                machine.do("make-directory", path, user)
            case Copy(sources, placement):
                with self._stream(sources) as (stream, count):
                    if count > 1:
                        placement = placement._replace(target=placement.target.rstrip("/") + "/")
                    machine.do("copy", placement, stdin=stream)
            case Run(process, mounts, trees):
                binds = (it for it in mounts if it.kind == "bind")
                for mount, tree in zip(binds, trees, strict=True):
                    with self._stream([tree]) as (stream, _):
                        machine.do("fill-scratch", mount.source, stdin=stream)
                for name in {it.source for it in mounts if it.kind == "cache"} - machine.caches:
                    for stored in self._cached(name) or ():
                        with stored.open("rb") as stream:
                            machine.do("fill-scratch", name, stdin=stream)
                    machine.caches.add(name)
                process = process._replace(env=(*self._proxies, *process.env))
                machine.do("run", process, mounts, on_line=lambda line: self._log(f"  {line}"))

    def _fetch(self, stage: Stage, layers: list[Path], selection: Selection) -> Path:
        """The stream of a stage's files that another stage takes."""
        key = digest("files", _names(layers), selection)
        if not (found := self._cache.get(key, self._work)):
            found = [self._receive(self._machine_at(stage, layers), "send", selection)]
            self._cache.put(key, found)
        return found[0]

    def _machine_at(self, stage: Stage, layers: list[Path]) -> "Machine":
        from .machine import Machine

        if self._machine and _names(self._machine.layers) != _names(layers):
            self._keep_caches()
            self._machine.close()
            self._machine = None
        if not self._machine:
            self._machine = Machine(stage, layers, self._options, self._settings, self._reporter)
        return self._machine

    def _keep_caches(self) -> None:
        """Store what the VM has in cache mounts. Of two builds at once, the later one's stays."""
        while self._machine and self._machine.caches:
            name = self._machine.caches.pop()
            if (path := self._receive(self._machine, "send-scratch", name)).stat().st_size:
                self._cache.put(name, [path])
            self._renewed.add(name)

    def _cached(self, key: str) -> list[Path] | None:
        is_usable = self._uses_cache or key in self._renewed
        return self._cache.get(key, self._work) if is_usable else None

    def _receive(self, machine: "Machine", *order: object) -> Path:
        with (self._work / "new").open("wb") as file:
            machine.do(*order, stdout=file)
        return self._seal("tree")

    def _seal(self, suffix: str) -> Path:
        return self._work / blobs.seal(self._work / "new", suffix)

    @contextmanager
    def _stream(self, sources: Sequence[Source]) -> Iterator[tuple[IO[bytes], int]]:
        """The sources in one file, and how many things they have matched."""
        with tempfile.TemporaryFile(dir=self._work) as stream:
            count = sum(self._inputs.write(source, stream) for source in sources)
            stream.flush()
            yield stream, count

    def _log(self, line: str) -> None:
        (self._options.log or self._reporter.progress)(line)


def _names(layers: list[Path]) -> list[str]:
    return [path.name for path in layers]


def _short(step: Step) -> str:
    text = printable(" ".join(step.text.split()))
    return text if len(text) <= _MAX_HEADING else f"{text[:_MAX_HEADING]}..."


@contextmanager
def _blaming(step: Step) -> Iterator[None]:
    try:
        with blamed_on(step.place):
            yield
    except StepFailed as error:
        raise StepFailed(f"{step.place}: `{_short(step)}` {error}") from None
