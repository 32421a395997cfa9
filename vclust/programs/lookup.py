"""Which copy of a program to run: the one of the settings, else the host's, else a fetched one."""

import os
import re
import sys
from functools import cache
from pathlib import Path

from ..config.settings import Settings
from ..model.errors import UsageError, VclustError
from ..system import spawn
from .catalogue import BUSYBOX, FIX, UEFI_BUILDS, Program
from .store import Store

_PROBE_SECONDS = 60


def find_program(settings: Settings, program: Program, chosen: str = "", what: str = "") -> str:
    """Return its path, or raise UsageError. `chosen` stands in for its setting."""
    if chosen := chosen or configured(settings, program):
        if found := _which(chosen):
            return found
        raise UsageError(
            f"cannot find {what or program.title}: {chosen} is not a program.",
            f"Install it, or give its path in VCLUST_{program.setting.upper()} or as "
            f"`{program.setting}` in config.yaml.",
        )
    own, store = hosts_own(settings, program), Store(settings)
    if own and (not store.has(program) or is_fit(program, own)):
        return own
    if bundle := store.bundle_of(program):
        return str(bundle / "bin" / program.name)
    if own:
        return own
    raise UsageError(f"cannot find {program.title}: no {program.name} on PATH.", FIX)


def configured(settings: Settings, program: Program) -> str:
    return (getattr(settings, program.setting) or "") if program.setting else ""


def hosts_own(settings: Settings, program: Program) -> str | None:
    beside = os.path.join(os.path.dirname(settings.qemu or ""), program.name)
    names = [beside, *program.names] if program.is_beside_qemu else program.names
    return next(filter(None, map(_which, names)), None)


def fault_of(program: Program, path: str) -> str:
    """Why that copy does not serve, as the end of a sentence about it, or nothing."""
    try:
        child = spawn.start([path, *program.probe], stdout=spawn.PIPE, stderr=spawn.MERGED)
        said = spawn.collect(child, program.name, _PROBE_SECONDS)[0]
        if program is BUSYBOX and not is_static(path):
            return "is not static"
    except VclustError:
        return f"did not answer within {_PROBE_SECONDS} s"
    except OSError as error:
        return f"cannot be run: {error.strerror}"
    if not (found := re.search(program.answer, said.decode(errors="replace"))):
        return f"{spawn.describe_exit(child.returncode)}{spawn.excerpt(said, 2)}".removesuffix(".")
    if tuple(map(int, found.groups())) < program.oldest:
        return f"is older than {'.'.join(map(str, program.oldest))}"
    return ""


def is_static(path: Path | str) -> bool:
    with open(path, "rb") as file:
        return b"/ld-" not in file.read(4096)  # the name of a loader


def uefi_builds(*roots: Path | str) -> list[tuple[str, str]]:
    """The UEFI firmware in those `share` directories, each with the file of its variables."""
    builds = ((Path(root, code), name) for root in roots for code, name in UEFI_BUILDS)
    pairs = ((str(code), str(code.with_name(name))) for code, name in builds)
    return [pair for pair in pairs if all(map(os.path.isfile, pair))]


@cache
def is_fit(program: Program, path: str) -> bool:
    return not fault_of(program, path)


def _which(name: str) -> str | None:
    """Look on PATH, beside the interpreter (as in conda), and in the system's places."""
    import shutil

    places = [os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)]
    places += [f"{sys.base_prefix}/bin", "/usr/libexec"]
    found = shutil.which(name, path=os.pathsep.join(places))
    return found and os.path.abspath(found)
