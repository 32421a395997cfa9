import re

from tests.support.accounts import CHECKOUT


def test_the_tutorials_commands_do_what_it_says(vms):
    follow_tutorial(vms, CHECKOUT / "doc/guide/tutorial.md")


def follow_tutorial(vms, page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)
    said = vms.sh("set -e\n" + "".join(blocks), timeout=240)
    lines = said.out.splitlines()
    assert {"vm0: root", "vm1: root"} <= set(lines)
    assert lines.count("vm1") == 2
    assert "2 succeeded, 1 failed" in said.err
    assert lines[-3:] == ["4 1.in", "4 2.in", "6 3.in"]
    attempts = vms.json("vclust task list --json --log tutorial/sweep.jsonl")
    assert [task["attempts"] for task in attempts] == [1, 1, 2]
