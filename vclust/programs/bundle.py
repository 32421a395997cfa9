"""Makes unpacked programs run from where they are, whatever the host has installed.

A bundle has every library of its programs, down to libc, and its own loader starts them. So it
works on hosts with other packages or another distribution, and after an upgrade of the system.
The loader gets the libraries as an argument, so the children of a program inherit nothing.
"""

import os
import re
import shlex
from collections.abc import Callable, Sequence
from fnmatch import translate
from pathlib import Path

from .catalogue import QEMU, QEMU_DATA, QEMU_MODULES, Program
from .lookup import is_static

_PROGRAM_PLACES = ("usr/bin", "bin", "usr/sbin", "sbin", "usr/libexec", "usr/lib/qemu")
_LIBRARY_PLACE = r"(usr/)?lib(64|/\w+-linux-gnu)"


def needed_by(programs: Sequence[Program]) -> Callable[[str], bool]:
    """Whether they need a file of their packages. Homes have quotas, so no others are kept."""
    patterns = [rf"{_LIBRARY_PLACE}/[^/]+\.so(\.[^/]+)?"]
    for program in programs:
        patterns += map(translate, (*_places(program), *program.files))
    pattern = re.compile("|".join(patterns))
    return lambda name: bool(pattern.fullmatch(name))


def add_command(bundle: Path, program: Program) -> None:
    """Make bin/NAME for a program, if it is beneath root/."""
    root, command = bundle / "root", bundle / "bin" / program.name
    if not (place := next((it for it in _places(program) if (root / it).is_file()), None)):
        return
    if is_static(root / place):  # as busybox must be, which is copied into guests
        _link(command, root / place)
        return
    directories = [Path(parent) for parent, _, _ in os.walk(root)]
    libraries = [it for it in directories if re.fullmatch(_LIBRARY_PLACE, _name(it, root))]
    if not (loaders := [it for directory in libraries for it in directory.glob("ld-linux*.so.*")]):
        return
    _link(bundle / "loaders" / program.name, loaders[0])  # `top` shows the name of this link
    # A home may have a colon in its name. The loader expands $ORIGIN after it has split the list.
    path = ":".join(f"$ORIGIN/{_name(it, (root / place).parent)}" for it in sorted(libraries))
    words = [f'"$bundle/loaders/{program.name}"', "--library-path", shlex.quote(path)]
    words += [f'"$bundle/root/{place}"']
    lines = ["#!/bin/sh", "bundle=${0%/*}/.."]
    if program is QEMU:
        words += [f'-L "$bundle/root/{it}"' for it in QEMU_DATA if (root / it).is_dir()]
        for modules in [it for it in QEMU_MODULES if (root / it).is_dir()][:1]:
            lines += [f'export QEMU_MODULE_DIR="$bundle/root/{modules}"']
            _mask_modules(Path("/", modules), root / modules)
    command.parent.mkdir(exist_ok=True)
    command.write_text("\n".join([*lines, f'exec {" ".join(words)} "$@"\n']))
    command.chmod(0o755)


def _places(program: Program) -> list[str]:
    names = dict.fromkeys(map(os.path.basename, program.names))
    return [f"{place}/{name}" for name in names for place in _PROGRAM_PLACES]


def _name(path: Path, start: Path) -> str:
    return os.path.relpath(path, start)


def _link(path: Path, target: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    path.symlink_to(_name(target, path.parent))


def _mask_modules(of_host: Path, own: Path) -> None:
    """For a module that it lacks, QEMU would take the host's, of another build, and abort."""
    for module in of_host.glob("*.so"):
        if not (own / module.name).exists():
            (own / module.name).touch()
