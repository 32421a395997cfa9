"""What a wait for tasks shows, on a terminal and in a file."""

import re

from tests.support.terminal import Terminal

from .test_tasks import AWAIT, two

__all__ = ["two"]


def test_a_sweep_has_a_bar_on_a_terminal_and_plain_lines_elsewhere(two):
    two.write("cases", "\n".join(["true", "false", *map(AWAIT.format, ("third", "fourth"))]))
    with Terminal(two, "exec vclust task submit --from cases --wait") as terminal:
        terminal.expect("waiting: [######------] 2 of 4 tasks")
        logged = two.start("exec vclust task wait --json")
        with Terminal(two, "set -m; vclust task wait & wait") as background:
            line = logged.stderr.readline()
            assert line == b"vclust: waiting: 2 of 4 tasks; 1 failed, 2 running\n"
            terminal.resize(24, 50)
            two.write("third", "")
            terminal.expect("waiting: [#####--] 3 of 4 tasks, ")
            two.write("fourth", "")
            background.expect("3 succeeded")
        terminal.expect("--failed\r\n")
        assert terminal.status() == 1
    summary = "vclust: 3 succeeded, 1 failed. See: vclust task list --failed"
    assert terminal.screen() == ["1-4", summary, ""]
    last = [frame for frame in terminal.frames() if "3 of 4" in frame][-1]
    assert re.match(r".* tasks, [\d.]+/(s|min)", last) and len(last) < 50
    assert background.frames() == []
    assert re.fullmatch(rb"(vclust: waiting: [ -~]+\n)*", logged.communicate()[1])
    assert two.sh("vclust task submit --wait -- true").err == "vclust: 1 succeeded.\n"
