"""Runs the system's programs as root: with a fixed PATH and a deadline."""

import os
import subprocess
from collections.abc import Iterable, Mapping

from ..model.errors import VclustError
from ..model.text import printable

PATH = "/usr/sbin:/sbin:/usr/bin:/bin"
_SECONDS = 20


def run(
    program: str, *arguments: str, lines: Iterable[str] = (), env: Mapping[str, str] = {}
) -> str:
    """Run a program with some lines as its input, and return its output."""
    feed, env = "".join(f"{line}\n" for line in lines).encode(), {**env, "PATH": PATH}
    try:
        done = subprocess.run(
            [program, *arguments], input=feed, capture_output=True, timeout=_SECONDS, env=env
        )
    except FileNotFoundError:
        hint = "Install iproute2 and nftables." if program in ("ip", "bridge", "nft") else ""
        raise VclustError(f"there is no `{program}`.", hint) from None
    except subprocess.TimeoutExpired:
        raise VclustError(f"{program} did not finish within {_SECONDS} s.") from None
    if done.returncode:
        said = printable(" ".join(os.fsdecode(done.stderr[-2000:]).split()))
        raise VclustError(f"{program} exited with status {done.returncode}: {said}")
    return os.fsdecode(done.stdout)
