"""The parts of the guest agent that need no VM."""

import subprocess
import sys

import pytest

from vclust.guest import files
from vclust.system.package import PACKAGE

SIGNAL_THREE = """
import signal, subprocess
from vclust.guest.processes.process_tree import signal_children
children = [subprocess.Popen(["sleep", "9"], process_group=it) for it in (None, None, 0)]
signal_children(signal.SIGTERM)
print(*(child.wait() for child in children))
"""


def test_every_child_is_signalled_also_before_it_has_left_the_agents_group():
    said = subprocess.check_output([sys.executable, "-c", SIGNAL_THREE], cwd=PACKAGE.parent)
    assert said.split() == [b"-15"] * 3


@pytest.mark.parametrize("before", ["", "root:x:0:", "root:x:0:\n"])
def test_an_account_gets_a_line_of_its_own_however_the_file_ends(tmp_path, before):
    group = tmp_path / "group"
    group.write_text(before)
    files.append(str(group), "ann:x:7:\n")
    assert group.read_text().split("\n") == [*before.split(), "ann:x:7:", ""]
