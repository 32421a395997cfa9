"""Drives gdb with the lines that vclust prints."""

import re
import shlex

PANIC = "sh -c 'echo c >/proc/sysrq-trigger'"


def gdb_lines(notices):
    """The line to type for each VM."""
    return dict(re.findall(r"to debug (vm\d+), .*run: (.*)", notices))


def gdb(line, *commands):
    """That line of shell, with commands in place of a user."""
    return " ".join((line, "-nx -batch", *(f"-ex {shlex.quote(it)}" for it in commands)))


def stop_at(user, line, breakpoint, vm, trigger, *commands):
    """Return what gdb has printed, and then what the command that hits the breakpoint has."""
    script = gdb(line, f"break {breakpoint}", "shell echo is set", "continue", *commands, "detach")
    debugger, said = user.start(f"{script} 2>&1"), b""
    while not said.endswith(b"is set\n"):
        said += (more := debugger.stdout.readline())
        assert more, said
    output = user.sh(f"vclust run -w {vm} -- {trigger}").out
    said += debugger.stdout.read()
    assert debugger.wait() == 0, said
    return said.decode(), output
