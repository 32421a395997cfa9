"""What RUN, COPY and ADD are to do, once their variables and options are read."""

import csv
import posixpath
import re
from collections.abc import Callable

from e2b_dockerfile_utils import parse_heredoc

from ...guest.building.orders import Placement, Process, Selection, StepMount
from ...guest.building.placing import MODE
from ...guest.building.trees import has_wildcard
from ...model.errors import UsageError, nearest
from ...model.text import quoted
from ...model.units import parse_size
from ...system.files import digest
from .configuration import Scope
from .dockerfile import Instruction, content_of, is_on
from .steps import Copy, Files, Heredoc, Run, Source, Stage

FindStage = Callable[[str], Stage]  # by what --from says

_SCRIPTS = "/dev/pipes"  # where BuildKit has a here-document that is a program
_READ_SCRIPTS = 'for script in "$0"/*.sh; do [ ! -f "$script" ] || . "$script"; done; exec "$@"'
_SYNONYMS = {"dst": "target", "destination": "target", "src": "source", "readonly": "ro"}
_SYNONYMS |= {"readwrite": "rw"}
_NEVER_GIVEN = ("secret", "ssh")  # a step runs without them, as when `docker build` is given none
_MOUNT_KEYS = {
    "bind": ("target", "ro", "rw", "source", "from"),
    "cache": ("target", "ro", "rw", "id", "sharing", "mode", "uid", "gid"),
    "tmpfs": ("target", "ro", "rw", "size"),
}
_REMOTE = r"(https?|git|ssh)://|git@"


def run_of(it: Instruction, scope: Scope, find_stage: FindStage) -> Run:
    if (network := it.flag("network") or "default") not in ("default", "none"):
        raise _refused(f"RUN --network={network}", "A step has NAT, or `none`.")
    if it.flag("security") not in ("", "sandbox", "insecure"):  # root in a VM may do all
        raise UsageError("--security is sandbox or insecure.")
    if "device" in it.flags:
        raise _refused("RUN --device")
    mounts: list[StepMount] = []
    sources: list[Files] = []
    for text in it.flags.get("mount", ()):
        fields = _mount_fields(text, it, scope)
        if fields["type"] in _NEVER_GIVEN:
            continue
        mounts.append(mount := _mount(fields, scope, f"bind-{len(sources)}"))
        if mount.kind == "bind":
            if has_wildcard(source := fields.get("source") or "."):
                raise UsageError("the source of a mount can have no wildcard.")
            stage = find_stage(fields["from"]) if fields.get("from") else None
            sources.append(Files(Selection((source,)), stage))
    argv, script = _program(it, scope)
    if scripts := scope.config.env_scripts:
        argv = ("/bin/sh", "-c", _READ_SCRIPTS, scripts, *argv)
    env = tuple(f"{name}={value}" for name, value in scope.variables.items())
    process = Process(argv, env, scope.path("."), scope.config.user, script, network != "none")
    return Run(process, tuple(mounts), tuple(sources))


def copy_of(it: Instruction, scope: Scope, find_stage: FindStage) -> Copy:
    variables = scope.variables
    for name in it.flags.keys() & {"checksum", "keep-git-dir"}:
        raise _refused(f"ADD --{name}", "Download in a RUN step.")
    if len(it.words) < 2:
        raise UsageError(f"{it.name} needs a source and a destination.")
    owner, mode, origin = (it.expand(it.flag(n), variables) for n in ("chown", "chmod", "from"))
    if mode and not re.fullmatch(MODE, mode):
        raise UsageError(f"--chmod takes a mode such as 755 or u+x, not {quoted(mode)}.")
    is_on(it.flag("link") or "false", "--link")  # it only changes how Docker caches
    keeps_parents = is_on(it.flag("parents") or "false", "--parents")
    unpacks = it.name == "ADD" and is_on(it.flag("unpack") or "true", "--unpack")
    excluded = tuple(it.expand(word, variables) for word in it.flags.get("exclude", ()))
    stage, heredocs = find_stage(origin) if origin else None, it.heredocs[::-1]
    sources: list[Source] = []
    for word in it.words[:-1]:
        if heredocs and parse_heredoc(word):
            content = content_of(doc := heredocs.pop())
            content = it.expand(content, variables, has_quotes=False) if doc.expand else content
            sources.append(Heredoc(doc.name, content))
            continue
        if re.match(_REMOTE, pattern := it.expand(word, variables)):
            raise _refused(f"{it.name} of a URL", "Download it in a RUN step.")
        if keeps_parents and "/./" in pattern:
            raise _refused("`/./` in COPY --parents")
        selection = Selection((pattern,), keeps_parents, keeps_links=not excluded)
        sources.append(Files(selection, stage, excluded, unpacks))
    if heredocs:
        raise UsageError("a here-document cannot be the destination, or have a space after <<.")
    written = it.expand(it.words[-1], variables)
    is_directory = posixpath.basename(written) in ("", ".", "..") or len(sources) > 1
    target = scope.path(written).rstrip("/") + ("/" if is_directory else "")
    return Copy(tuple(sources), Placement(target, owner, mode, keeps_parents))


def _refused(what: str, hint: str = "") -> UsageError:
    return UsageError(f"vclust cannot honour {what}.", hint)


def _program(it: Instruction, scope: Scope) -> tuple[tuple[str, ...], str]:
    """Its arguments, and its content if it is a here-document with a #! line."""
    if it.is_json:
        return tuple(it.words), ""
    line = it.words[0]
    if len(it.heredocs) == 1 and re.fullmatch(r"<<-?\s*\S+", line):
        if (content := content_of(doc := it.heredocs[0])).startswith("#!"):
            return (f"{_SCRIPTS}/{posixpath.basename(doc.name)}",), content
        return (*scope.shell, content), ""
    return (*scope.shell, line + "".join(f"\n{d.content}{d.name}" for d in it.heredocs)), ""


def _mount_fields(text: str, it: Instruction, scope: Scope) -> dict[str, str]:
    fields = {"type": "bind"}
    try:
        parts = next(csv.reader([text]))
    except csv.Error as error:
        raise UsageError(f"--mount is not valid: {error}.") from None
    for part in parts:
        key, equals, value = part.partition("=")
        key = _SYNONYMS.get(key.lower(), key.lower())
        fields[key] = it.expand(value, scope.variables) if equals else "true"
    if (kind := fields["type"].lower()) in _NEVER_GIVEN:
        if is_on(fields.get("required", "false"), "required"):
            raise _refused(f"a required RUN --mount=type={kind}")
        return {"type": kind}
    if kind not in _MOUNT_KEYS:
        raise UsageError(f"there is no mount of type {quoted(kind)}.", nearest(kind, _MOUNT_KEYS))
    for key in fields.keys() - {"type", *_MOUNT_KEYS[kind]}:
        raise _refused(f"{quoted(key)} in a {kind} mount", nearest(key, _MOUNT_KEYS[kind]))
    if fields.get("sharing", "shared") not in ("shared", "private", "locked"):
        raise UsageError("sharing is shared, private or locked.")  # each build has its own copy
    return fields | {"type": kind}


def _mount(fields: dict[str, str], scope: Scope, bind_name: str) -> StepMount:
    kind, target = fields["type"], scope.path(fields.get("target", ""))
    if not fields.get("target") or target == "/":
        raise UsageError("a mount needs a target other than /.")
    is_read_only = kind == "bind"
    if "rw" in fields:
        is_read_only = not is_on(fields["rw"], "rw")
    elif "ro" in fields:
        is_read_only = is_on(fields["ro"], "ro")
    if kind == "bind":
        return StepMount(kind, target, bind_name, is_read_only)
    if kind == "tmpfs":
        size = fields.get("size", "0")
        count = int(size) if re.fullmatch("[0-9]{1,18}", size) else parse_size(size) << 20
        return StepMount(kind, target, "", is_read_only, 0o1777, size=count)
    numbers = [fields.get("mode", "755"), fields.get("uid", "0"), fields.get("gid", "0")]
    if not re.fullmatch("0?[0-7]{1,4} [0-9]{1,9} [0-9]{1,9}", " ".join(numbers)):
        raise UsageError("a cache's mode is octal, and its uid and gid are numbers.")
    mode, uid, gid = int(numbers[0], 8), int(numbers[1]), int(numbers[2])
    name = f"cache-{digest(fields.get('id') or target, mode, uid, gid)}"
    return StepMount(kind, target, name, is_read_only, mode, uid, gid)
