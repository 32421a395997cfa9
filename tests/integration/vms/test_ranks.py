"""A rank's network outlives a node agent that is stuck."""

import os
from pathlib import Path

from tests.support.guests import offline
from tests.support.user import eventually, processes

_OPENING_A_FIFO = ("wait_for_partner", "fifo_open")


def test_guests_reach_each_other_while_their_node_agent_is_stuck_on_a_file(vms):
    def pings():
        return (vms.home / "shared/pings").read_text().count("\n")

    offline(vms).write("shared/pings", "")
    vms.detach("--mount shared:/src tiny:2")
    pinging = "while ping -c1 -W9 vm1; do echo >>/src/pings; echo >/dev/console; sleep .1; done"
    (logs,) = vms.root.glob("**/logs")
    log = logs / "vm0.log"
    # Opening a FIFO that has no reader blocks, as opening a file on a stalled NFS server does.
    vms.sh(f"vclust run -w vm0 -- sh -c '({pinging}) >/dev/null 2>&1 &'")
    vms.sh(f"mkfifo fifo && ln -sf $PWD/fifo {log}")
    try:
        (agent,) = processes("vclust.node")
        eventually(lambda: Path(f"/proc/{agent.pid}/wchan").read_text() in _OPENING_A_FIFO)
        start = pings()
        vms.sh("timeout --foreground -s KILL 2 vclust run -w vm1 -- true", 137)
        eventually(lambda: pings() > start + 5)
        assert Path(f"/proc/{agent.pid}/wchan").read_text() in _OPENING_A_FIFO
    finally:
        os.unlink(log)
        reader = os.open(vms.home / "fifo", os.O_RDONLY | os.O_NONBLOCK)
    vms.sh("vclust run -- true")
    os.close(reader)
    vms.sh("vclust cancel")
