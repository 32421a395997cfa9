"""Calls the setup helper."""

import json
import os
import subprocess
from typing import Any

from ..config.batch import BatchSettings
from ..model.errors import Unreachable, UsageError, VclustError
from ..system import spawn

_HELPER_SECONDS = 190  # it gives itself less


def call_helper(site: BatchSettings, verb: str, request: dict[str, Any]) -> dict[str, Any]:
    if not site.setup_helper:
        raise UsageError("this needs the setup helper, and batch.yaml has no setup-helper.")
    argv = ["sudo", "-n", "--"] * bool(os.getuid()) + [site.setup_helper, verb]
    pipe, env = spawn.PIPE, {"PATH": os.environ.get("PATH", os.defpath), "LC_ALL": "C"}
    try:
        child = spawn.start(
            argv, stdin=pipe, stdout=pipe, stderr=pipe, env=env, cwd="/", session=True
        )
    except OSError as error:
        raise UsageError(f"cannot run {argv[0]}, for the setup helper: {error.strerror}.") from None
    try:
        output, errors = child.communicate(json.dumps(request).encode(), _HELPER_SECONDS)
    except subprocess.TimeoutExpired:
        spawn.reap_later(child)  # it is root's, and has a deadline of its own
        raise VclustError(f"the setup helper did not finish within {_HELPER_SECONDS} s.") from None
    except KeyboardInterrupt:
        child.communicate(timeout=_HELPER_SECONDS)  # what it makes can be undone only afterwards
        raise
    try:
        answer: dict[str, Any] = json.loads(output)
    except ValueError:
        how = spawn.describe_exit(child.returncode) + spawn.excerpt(errors)
        if not 0 <= child.returncode < 128:  # sudo has let it run
            raise VclustError(f"the setup helper {how}") from None
        raise VclustError(
            f"`{' '.join(argv)}` {how}\n"
            "Ask an admin to run `vclust admin init`, and whether you may use vclust here."
        ) from None
    if "error" in answer:
        kind = UsageError if child.returncode == UsageError.status else VclustError
        raise (Unreachable if answer.get("unreachable") else kind)(answer["error"])
    return answer
