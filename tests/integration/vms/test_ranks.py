"""A rank outlives its QEMU, and its network outlives a node agent that is stuck."""

import os
from pathlib import Path

from tests.support.guests import offline
from tests.support.user import eventually, processes

_OPENING_A_FIFO = ("wait_for_partner", "fifo_open")

_REPLACE_QEMU = """
import asyncio, pathlib, types
from vclust.config.settings import load_settings
from vclust.model.report import Reporter
from vclust.model.request import Request
from vclust.model.states import VmState
from vclust.network.forwarder import Forwarder
from vclust.node.plan import Plan
from vclust.node.rank import Node
from vclust.node.vm.rank import VmRank
from vclust.node.vm.warm_images import WarmImages
from vclust.system.children import Children
from vclust.vm.templates.catalogue import Catalogue
from vclust.vm.host_check import for_this_host

async def main():
    settings, here, events = load_settings(), pathlib.Path.cwd(), asyncio.Queue()
    spec = Catalogue(settings).specs(Request("tiny"))["tiny"]
    qemu, spec = for_this_host(settings, spec, Reporter())
    slot = types.SimpleNamespace(cpus=1, memory=256, cores=(), is_vm=True, template="tiny")
    notes = types.SimpleNamespace(number="", native_id="")
    job = types.SimpleNamespace(id="1", vm_count=2, user="someone", is_scheduled=False)
    job.scheduler = notes
    plan = Plan({"tiny": spec}, 60, 1, Request("tiny:2"))
    placement = types.SimpleNamespace(slots=[slot] * 2)
    shared = Children(), asyncio.Semaphore(2), events.put_nowait, (), {}
    node = Node(job, placement, plan, settings, here, here, "", *shared)
    warm_images, network = WarmImages(node), Forwarder()
    vms = [VmRank(node, rank, qemu, spec, warm_images, network) for rank in range(2)]

    async def running():
        while (state := getattr(await events.get(), "state", None)) is not VmState.RUNNING:
            assert state is not VmState.FAILED

    async def run(script):
        command = vms[0].running()[1].run(["sh", "-ec", script])
        print(await command.error_text() or " ".join(command.output.decode().split()))

    facts = "hostname; cat /etc/machine-id; ping -c1 vm1 >/dev/null; echo spoke >/dev/console"
    await running(), await running()
    await run(f"{facts}; touch /mark")
    old, session = vms[0].running()
    sleeper = session.run(["sleep", "1000"])
    await vms[0].replace_qemu()
    assert old.qemu.exited.done()
    print(await sleeper.error_text())
    await running()
    await run(f"{facts}; [ ! -e /mark ]")
    for vm in vms:
        await vm.stop()
    await warm_images.close()

asyncio.run(main())
"""


def test_a_rank_keeps_its_console_port_and_identity_when_it_replaces_its_qemu(vms):
    offline(vms).mkdir(vms.home / "logs")
    before, lost, after = vms.python(_REPLACE_QEMU).splitlines()
    assert (before.split()[0], lost, after) == ("vm0", "was restarted", before)
    assert (vms.home / "logs/vm0.log").read_text().count("spoke") == 2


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
