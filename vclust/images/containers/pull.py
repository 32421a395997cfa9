"""Fetches an image from a registry with skopeo, which knows credentials, proxies and mirrors."""

import os
import re
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from ...config.settings import Settings
from ...model.errors import Cause, UsageError
from ...model.measure import Measure
from ...model.report import Reporter
from ...model.text import printable
from ...programs.catalogue import SKOPEO
from ...programs.lookup import find_program
from ...system import spawn
from ...system.debug_log import ignored
from ...system.files import entries
from .manifests import download_size
from .references import Reference

_RETRIES = 3
_STALL_SECONDS = 300
_LOOK_SECONDS = 0.25
_BRIEF_SECONDS = 1  # a pull that ends so soon needs no total
_MANIFEST_SECONDS = 30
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


def pull(settings: Settings, reference: Reference, directory: Path, reporter: Reporter) -> None:
    """Put its manifest and its blobs in a new directory."""
    skopeo, env = find_program(settings, SKOPEO), _environment(directory)
    argv = [skopeo, "--override-os=linux", "--override-arch=amd64"]
    if not any(os.path.exists(os.path.expanduser(path)) for path in _POLICIES):
        argv.append("--insecure-policy")  # no signatures are required, as by default
    argv += ["copy", "--quiet", "--remove-signatures", f"--retry-times={_RETRIES}"]
    if reference.is_on_loopback:  # as Docker has it
        argv.append("--src-tls-verify=false")
    argv += [str(reference), f"dir:{directory}"]
    child = spawn.start(argv, stderr=spawn.PIPE, env=env, parent_death=spawn.KILL)
    total: int | None = None

    def find_total() -> None:
        nonlocal total
        with ignored(OSError, ValueError, subprocess.TimeoutExpired):
            total = download_size(partial(_manifest, skopeo, env, reference))

    def on_size(size: int) -> None:
        reporter.measure(Measure(f"pulling {reference.short_name}", size, total))

    # skopeo writes the manifest last, so the total takes a request of its own.
    asking = threading.Timer(_BRIEF_SECONDS, find_total)
    asking.daemon = True
    with child:
        try:
            if reporter.shows_measures:
                asking.start()
            said = _follow(child, reference, directory, on_size)
        finally:
            asking.cancel()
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


def _manifest(skopeo: str, env: dict[str, str], reference: Reference, digest: str) -> bytes:
    argv = [skopeo, "inspect", "--raw", str(reference._replace(digest=digest or reference.digest))]
    if reference.is_on_loopback:
        argv.append("--tls-verify=false")
    with spawn.start(argv, stdout=spawn.PIPE, env=env, parent_death=spawn.KILL) as child:
        try:
            return child.communicate(timeout=_MANIFEST_SECONDS)[0]
        finally:
            child.kill()


def _follow(
    child: spawn.Child, reference: Reference, directory: Path, on_size: Callable[[int], None]
) -> bytes:
    """Wait for skopeo, and return its stderr. It tells a pipe nothing of its progress."""
    size, changed_at = 0, time.monotonic()
    while time.monotonic() < changed_at + _STALL_SECONDS:
        on_size(size)
        with suppress(subprocess.TimeoutExpired):
            return child.communicate(timeout=_LOOK_SECONDS)[1]
        with suppress(FileNotFoundError):  # a blob has just been given its name
            earlier, size = size, sum(it.stat().st_size for it in entries(directory))
            changed_at = changed_at if size == earlier else time.monotonic()
    raise UsageError(
        f"cannot pull {reference}: nothing has arrived for {_STALL_SECONDS} s.",
        cause=Cause.REGISTRY,
    )


def _cause(said: bytes) -> str:
    last = said.decode(errors="replace").strip().rpartition("\n")[2]
    if found := re.search(r'msg="(.*)"', last):
        last = found[1].replace('\\"', '"')
    return printable(re.sub(r"^initializing source \S+ ", "", last)[:1000])
