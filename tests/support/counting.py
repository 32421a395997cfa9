"""A script whose output shows any line that a restore has lost or repeated."""

from itertools import dropwhile

COUNTER = """
i=0
until [ -e /stop ]; do i=$((i + 1)); echo $i; usleep 100000; done
echo last $i
"""


def assert_counted(text):
    """vclust's notices may come before the first line, and nowhere else."""
    *numbers, last = dropwhile(lambda line: line.startswith("vclust: "), text.splitlines())
    assert numbers == [str(n + 1) for n in range(int(last.split()[1]))]
