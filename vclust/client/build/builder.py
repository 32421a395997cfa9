"""A whole build: it is planned, compared with the image's last build, run, and published."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import cache
from pathlib import Path

from msgspec import to_builtins

from ...config.settings import Settings, load_settings
from ...images import blobs, disks
from ...images.build_cache import BuildCache
from ...images.containers.references import SCHEME
from ...images.repository import MAX_LAYERS, Content, Images, Repository, Revision, check_name
from ...model.definition import HOSTFS
from ...model.errors import UsageError, VclustError
from ...model.report import Reporter, blamed_on
from ...model.stack.project import Build
from ...model.text import quoted
from ...system.debug_log import ignored
from ...system.files import digest
from ..images import names as image_names
from . import dockerfile
from .context import Context
from .inputs import Inputs
from .options import Options
from .plan import AUTOMATIC, Planner
from .progress import StepCounter
from .steps import Files, Source, Stage, described

STDIN = "-"
_PROXIES = r"(?i)(https?|ftp|no|all)_proxy"
_DEFAULTS = Options()
_ALIVE_SECONDS = 60


def build_image(
    build: Build, name: str, reporter: Reporter, options: Options = _DEFAULTS
) -> Revision:
    """Add a revision to the image of that name or tag, unless its latest is of the same build."""
    settings, name = load_settings(), _checked_name(name)
    options.check()
    own, cache_of_steps = Images(settings).own, BuildCache(settings)
    with reporter.working():
        with blamed_on(build.place) if build.place else nullcontext():
            text, path, shown = _read(build)
        context = Context(build.context, path, cache_of_steps)
        stages, inputs = _plan(build, text, shown, reporter), Inputs(context)
        reporter.progress("reading the files to build from")
        stamp = _stamp(stages, inputs)
        with ignored(VclustError, OSError):
            context.remember_checksums()
        latest = _latest(own, name)
        if latest and latest.origin_stamp == stamp and not build.no_cache:
            return latest
        from .runner import Runner

        if not options.log:
            reporter.notice(f"building the image {name} from {shown}")
        proxies = [f"{key}={value}" for key, value in build.args if re.fullmatch(_PROXIES, key)]
        try:
            with own.staging() as work, _kept_alive(work):
                counter = StepCounter(reporter, name, sum(len(it.steps) for it in stages))
                runner = Runner(
                    settings, inputs, work, counter, options, not build.no_cache, proxies
                )
                layers = runner.run(stages)
                if len(layers) > MAX_LAYERS:
                    layers = _merged(layers, work, settings, reporter)
                last, names = stages[-1], tuple(it.name for it in layers)
                content = Content(last.size, names, container=last.config, origin_stamp=stamp)
                if (latest := _latest(own, name)) and _has(latest, content):
                    return latest
                with own.staging() as staged:
                    for layer in layers:
                        with closing(blobs.Held(str(layer))) as held:
                            held.keep(staged, blobs.Progress(), runner.near)
                    return own.publish(staged, name, f"built from {shown}", content)
        finally:
            with ignored(VclustError, OSError):
                cache_of_steps.trim()


def _checked_name(tag: str) -> str:
    if "@" in tag:
        raise UsageError(f"{quoted(tag)} cannot name a new image.", "Leave out the part from @.")
    check_name(name := image_names.local_name(tag))
    if name in ("tiny", HOSTFS, "scratch"):
        raise UsageError(f"{name} is built in.", "Give the image another name.")
    return name


def _read(build: Build) -> tuple[str, str, str]:
    """The Dockerfile's text, its path if it has one, and its name for messages."""
    if not os.path.isdir(build.context):
        raise UsageError(f"there is no directory {quoted(build.context)} to build from.")
    if build.inline:
        return build.inline, "", "dockerfile_inline"
    if build.dockerfile == STDIN:
        return dockerfile.read_text(os.dup(0), "standard input"), "", "standard input"
    usual = [
        os.path.join(build.context, it) for it in ("Dockerfile", "dockerfile", "Containerfile")
    ]
    path = build.dockerfile or next(filter(os.path.exists, usual), usual[0])
    shown = os.path.normpath(path)
    with ignored(OSError):  # this process's directory is gone
        shown = shown.removeprefix(f"{os.getcwd()}/")
    return dockerfile.read_text(path, shown), path, shown


def _plan(build: Build, text: str, shown: str, reporter: Reporter) -> list[Stage]:
    @cache
    def find_image(reference: str) -> Revision:
        found = image_names.existing(reference)
        if not found and reference in ("tiny", HOSTFS):
            raise UsageError(f"{reference} has no disk to build on.")
        if found and build.pull and found.origin.startswith(SCHEME):
            return image_names.obtain(found.origin, reporter, "always")
        return found or image_names.obtain(reference, reporter)

    file, given = dockerfile.parse(text, shown), dict(build.args)
    stages = Planner(file, given, find_image).plan(build.target)
    lines = [*file.arguments, *(it for stage in file.stages for it in stage.instructions)]
    declared = {word.partition("=")[0] for it in lines if it.name == "ARG" for word in it.words}
    for name in given.keys() - declared - AUTOMATIC.keys():
        if not re.fullmatch(f"{_PROXIES}|BUILDKIT_.*", name):
            reporter.notice(f"{shown} has no ARG {quoted(name)}")
    return stages


def _stamp(stages: list[Stage], inputs: Inputs) -> str:
    """A value that changes with all that goes into the image. It needs nothing of the cache."""
    stamps: dict[Stage, str] = {}

    def of_source(source: Source) -> object:
        if isinstance(source, Files) and source.stage:
            return stamps[source.stage], source._replace(stage=None)
        return inputs.checksum(source)

    for stage in stages:
        if isinstance(stage.base, Revision):
            rows: list[object] = [*map(os.path.basename, stage.base.layers)]
        else:
            rows = [stage.base and stamps[stage.base]]
        for step in stage.steps:
            with blamed_on(step.place):
                rows.append((described(step), [*map(of_source, step.sources)]))
        stamps[stage] = digest(rows)
    return digest(stamps[stages[-1]], to_builtins(stages[-1].config))


def _latest(repository: Repository, name: str) -> Revision | None:
    for number in repository.numbers(name)[-1:]:
        with ignored(UsageError):  # a damaged one is built anew
            return repository.read(name, number)
    return None


def _has(revision: Revision, content: Content) -> bool:
    layers = tuple(map(os.path.basename, revision.layers))
    is_same_build = revision.origin_stamp == content.origin_stamp
    return is_same_build and (layers, revision.container) == (content.layers, content.container)


def _merged(layers: list[Path], work: Path, settings: Settings, reporter: Reporter) -> list[Path]:
    cache_of_steps, key = BuildCache(settings), digest("merged", [it.name for it in layers])
    if not (found := cache_of_steps.get(key, work)):
        whole = disks.merge(settings, layers, work, reporter)
        cache_of_steps.put(key, found := [work / blobs.seal_disk(whole, "its disk", reporter)])
    return found


@contextmanager
def _kept_alive(directory: Path) -> Iterator[None]:
    """`gc` takes a directory that has long been idle for one that a killed command has left."""
    ended = threading.Event()

    def touch() -> None:
        while not ended.wait(_ALIVE_SECONDS):
            with ignored(OSError):
                os.utime(directory)

    threading.Thread(target=touch, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
