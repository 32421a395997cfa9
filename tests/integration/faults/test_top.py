"""`vclust top`."""

import pytest

from tests.support.guests import offline
from tests.support.terminal import Terminal
from tests.support.user import eventually, processes
from vclust.cli.commands.vm.top import screenful
from vclust.client.vm.usage import vm_usage
from vclust.protocol.usage_calls import Counters, RankUsage

WORK = """
vclust run -w vm0 -- sh -ec '
    dd if=/dev/zero of=/d/zeros bs=1M count=4 conv=fsync
    ping -q -c1 -W30 -s 50000 10.200.0.2
    ping -q -c1 -W1 -s 50000 10.200.255.255 || :'
vclust service start spin -w vm2 -- sh -c 'while :; do :; done'
"""


def test_each_kind_of_rank_is_measured_also_when_it_hangs_or_is_off(vms):
    def top_once(is_so):
        command = "vclust top --json --interval 0.1"
        return eventually(lambda: is_so(*(found := vms.json(command))) and found)

    job = vms.env["VCLUST_JOB_ID"] = offline(vms).detach(
        "--backend local --disk 64M:/d tiny:2,host"
    )
    vms.sh(WORK)
    busy, other, host = top_once(
        lambda a, b, c: a["disk_read_bytes"] and b["disk_read_bytes"] and c["cpu_percent"]
    )
    assert busy["disk_written_bytes"] >= 4 << 20 > other["disk_written_bytes"]
    assert busy["net_sent_bytes"] > 100_000 > busy["net_received_bytes"] > 50_000
    assert busy["resident_bytes"] > 4 << 20
    assert host["net_sent_bytes"] is None
    vms.sh("vclust service stop spin -w vm2; vclust run -w vm1 -- poweroff -f", None)
    eventually(lambda: not processes(f"vclust-{job}-vm1"))

    (qemu,) = processes(f"vclust-{job}-vm0")
    qemu.suspend()
    hung, off, _ = top_once(lambda a, b, c: b["state"] == "off")
    qemu.resume()
    assert hung["disk_written_bytes"] is None and hung["cpu_seconds"] > 0
    assert off["cpu_seconds"] is None
    assert vms.sh("vclust top --interval 0.1").out.splitlines()[2].split()[3:5] == ["off", "-"]

    for key, status in (("q", 0), ("\x03", 130)):
        with Terminal(vms, "read; exec vclust top") as terminal:
            mode = terminal.mode()
            terminal.type("\n")
            terminal.expect("vm2")
            terminal.resize(4, 40)
            terminal.expect("the 2 busiest")
            terminal.type(key)
            terminal.expect("\x1b[?1049l")
            assert (terminal.status(), terminal.mode()) == (status, mode)
    vms.sh(f"vclust cancel {job}")


def reading(rank, pid, at, cpu_seconds):
    return RankUsage(
        rank, "tiny", "a-long-name" * 3, 1, 256, Counters(pid, at, cpu_seconds, 1 << 30)
    )


def test_a_rate_is_between_two_readings_of_one_qemu():
    before = reading(0, 7, 10, 4)
    assert vm_usage(reading(0, 7, 12, 5), before, "running").cpu_percent == 50
    assert vm_usage(reading(0, 8, 12, 5), before, "running").cpu_percent is None


@pytest.mark.parametrize(("width", "height"), [(200, 50), (80, 5), (1, 1)])
def test_a_screen_fits_its_terminal_and_keeps_the_busiest(width, height):
    vms = [vm_usage(reading(n, 1, 1, n), reading(n, 1, 0, 0), "running") for n in range(9)]
    lines = screenful("1", vms, width, height)
    assert len(lines) == min(height, 11) and max(map(len, lines)) <= width
    if width > 1:
        assert lines[1].endswith("NET-OUT/s") and any(it.startswith("vm8") for it in lines)
