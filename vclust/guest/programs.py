"""The guest's own programs, run without the cost of importing subprocess."""

import os

GUEST_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
TOOLS = "/.vclust/bin"  # busybox's, in every guest whose process 1 is the agent
BUSYBOX = f"{TOOLS}/busybox"


def best_shell() -> str:
    return "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"


def run(*argv: str) -> str:
    """Run a program. Return its error text if it fails, and else nothing."""
    places = (BUSYBOX, *(f"{directory}/{argv[0]}" for directory in GUEST_PATH.split(":")))
    program = next(filter(os.path.exists, places), None)
    if not program:
        return f"there is no {argv[0]}"
    reader, writer = os.pipe()
    with open(reader, "rb") as errors:
        try:
            actions = [(os.POSIX_SPAWN_DUP2, writer, 2)]
            pid = os.posix_spawn(program, argv, {"PATH": GUEST_PATH}, file_actions=actions)
        finally:
            os.close(writer)
        error_text = " ".join(os.fsdecode(errors.read()).split())
    return (error_text or f"{argv[0]} failed") if os.waitpid(pid, 0)[1] else ""
