"""The parts of the guest agent that need no VM."""

import subprocess
import sys

from vclust.system.directories import PACKAGE

SIGNAL_THREE = """
import signal, subprocess
from vclust.guest.offspring import signal_children
children = [subprocess.Popen(["sleep", "9"], process_group=it) for it in (None, None, 0)]
signal_children(signal.SIGTERM)
print(*(child.wait() for child in children))
"""


def test_every_child_is_signalled_also_before_it_has_left_the_agents_group():
    said = subprocess.check_output([sys.executable, "-c", SIGNAL_THREE], cwd=PACKAGE.parent)
    assert said.split() == [b"-15"] * 3
