"""Calls the setup helper, through sudo unless the caller is root."""

import os
import subprocess

from ..config.site import SiteSettings
from ..keystore.faults import EtcdFull
from ..model.errors import Cause, UsageError, VclustError, os_errors_as
from ..privileged import messages
from ..privileged.messages import Admitted, Create, Delete, Init, Initialised, Refusal, Resume
from ..protocol.envelope import error_for
from ..system import codec, spawn

_HELPER_SECONDS = 190  # it gives itself less


def init(site: SiteSettings, rejected: bool = False) -> Initialised:
    return codec.decode(call_helper(site, "init", Init(rejected)), Initialised)


def create(site: SiteSettings, request: Create | Resume) -> Admitted:
    return codec.decode(call_helper(site, "create", request), Admitted)


def delete(site: SiteSettings, request: Delete) -> None:
    call_helper(site, "delete", request)


def call_helper(site: SiteSettings, verb: str, request: object) -> bytes:
    """Return the helper's answer, or raise its error here."""
    if not site.setup_helper:
        raise UsageError("this needs the setup helper, and batch.yaml has no setup-helper.")
    argv = [*(["sudo", "-n", "--"] if os.getuid() else []), site.setup_helper, verb]
    env = {"PATH": os.environ.get("PATH", os.defpath), "LC_ALL": "C"}
    with os_errors_as(UsageError, f"cannot run {argv[0]}, for the setup helper"):
        child = spawn.start_piped(argv, env, stderr=spawn.PIPE)
    try:
        output, errors = child.communicate(codec.encode(request), _HELPER_SECONDS)
    except subprocess.TimeoutExpired:
        spawn.reap_later(child)  # it is root's, and has a deadline of its own
        message = f"the setup helper did not finish within {_HELPER_SECONDS} s."
        raise VclustError(message, cause=Cause.HELPER) from None
    except KeyboardInterrupt:
        child.communicate(timeout=_HELPER_SECONDS)  # what it makes can be undone only afterwards
        raise
    if not child.returncode and output:
        return output
    try:
        refusal = codec.decode(output, Refusal)
    except ValueError:
        how = spawn.describe_exit(child.returncode) + spawn.excerpt(errors)
        if not 0 <= child.returncode < 128:  # sudo has let it run
            raise VclustError(f"the setup helper {how}", cause=Cause.HELPER) from None
        raise VclustError(
            f"`{' '.join(argv)}` {how}\n"
            "Ask an admin to run `vclust admin init`, and whether you may use vclust here.",
            cause=Cause.HELPER,
        ) from None
    if refusal.is_malformed:
        raise messages.Malformed(refusal.error, refusal.hint)
    if refusal.is_full:
        raise EtcdFull(refusal.error, refusal.hint)
    raise error_for(refusal.kind, refusal.error, refusal.hint, refusal.cause)
