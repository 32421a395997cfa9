"""Fetches an image from a registry with skopeo, which knows credentials, proxies and mirrors."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

from ...model.errors import Cause, UsageError
from ...model.report import Reporter
from ...model.text import printable
from ...model.units import format_bytes
from ...system import spawn
from ...system.files import disk_usage
from .references import Reference

_RETRIES = 3
_STALL_SECONDS = 300
_POLICIES = ("~/.config/containers/policy.json", "/etc/containers/policy.json")
_HINTS = {
    "unauthorized|denied|authentication|username/password": (
        "Check its name. If it is private, log in with: skopeo login {registry}"
    ),
    "no image found in": "vclust's VMs are linux/amd64.",
    "manifest unknown|name unknown": "Check its name and its tag.",
    "dial tcp|proxyconnect": (
        "If this host needs a proxy, set https_proxy. Or pull it elsewhere, and import the file."
    ),
}


def find_skopeo() -> str:
    try:
        return spawn.find_program(None, ["skopeo"], "", "")
    except UsageError:
        raise UsageError(
            "pulling an image needs skopeo, which is not on PATH.",
            "Install it; without root, it is in conda-forge. Importing a file needs no tool.",
        ) from None


def pull(reference: Reference, directory: Path, reporter: Reporter) -> None:
    """Put its manifest and its blobs in a new directory."""
    argv = [find_skopeo(), "--override-os=linux", "--override-arch=amd64"]
    if not any(os.path.exists(os.path.expanduser(path)) for path in _POLICIES):
        argv.append("--insecure-policy")  # no signatures are required, as by default
    argv += ["copy", "--quiet", "--remove-signatures", f"--retry-times={_RETRIES}"]
    if reference.is_on_loopback:  # as Docker has it
        argv.append("--src-tls-verify=false")
    argv += [str(reference), f"dir:{directory}"]
    child = spawn.start(
        argv, stderr=spawn.PIPE, env=_environment(directory), parent_death=spawn.KILL
    )
    with child:
        try:
            said = _follow(child, reference, directory, reporter)
        finally:
            child.kill()
    if child.returncode:
        cause = _cause(said) or f"skopeo {spawn.describe_exit(child.returncode)}"
        hint = next((it for signs, it in _HINTS.items() if re.search(signs, cause)), "")
        hint = hint.format(registry=reference.registry)
        raise UsageError(f"cannot pull {reference}: {cause}.", hint, Cause.REGISTRY)


def _environment(directory: Path) -> dict[str, str]:
    """skopeo fails if it may not look into /run/containers, or a login's directory that is gone."""
    if os.access(os.environ.get("XDG_RUNTIME_DIR") or f"/run/containers/{os.getuid()}", os.X_OK):
        return dict(os.environ)
    return os.environ | {"XDG_RUNTIME_DIR": str(directory)}


def _follow(child: spawn.Child, reference: Reference, directory: Path, reporter: Reporter) -> bytes:
    """Report progress until it ends, and return its stderr. It has none to give to a pipe."""
    size = idle = 0
    while idle < _STALL_SECONDS:
        reporter.progress(f"pulling {reference}: {format_bytes(size)}")
        with suppress(subprocess.TimeoutExpired):
            return child.communicate(timeout=1)[1]
        earlier, size = size, disk_usage(directory)
        idle = idle + 1 if size == earlier else 0
    raise UsageError(
        f"cannot pull {reference}: nothing has arrived for {_STALL_SECONDS} s.",
        cause=Cause.REGISTRY,
    )


def _cause(said: bytes) -> str:
    last = said.decode(errors="replace").strip().rpartition("\n")[2]
    if found := re.search(r'msg="(.*)"', last):
        last = found[1].replace('\\"', '"')
    return printable(re.sub(r"^initializing source \S+ ", "", last)[:1000])
