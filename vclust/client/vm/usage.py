"""What a cluster's VMs use: their counters, and the rates between two readings of them."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from ...model.definition import vm_name
from ...model.errors import UsageError
from ...protocol.usage_calls import Counters, MeasureUsage, RankUsage
from ..launcher_calls import LauncherClient

INTERVAL = 1.0
_INTERVALS = 0.1, 3600
Reading = dict[int, RankUsage]


@dataclass(frozen=True, slots=True, kw_only=True)
class VmUsage:
    """One VM, as `vclust top --json` has it. A figure is None if it is off, or that is unknown.

    Totals count from the start of its QEMU. Sizes are bytes, and rates are bytes a second.
    """

    name: str
    template: str
    host: str
    state: str
    cpus: int
    memory: int  # MiB, as it was given
    cpu_percent: float | None  # 100 is one of the host's CPUs
    cpu_seconds: float | None
    resident_bytes: int | None
    disk_read_bytes: int | None
    disk_written_bytes: int | None
    net_received_bytes: int | None
    net_sent_bytes: int | None
    disk_read_rate: float | None
    disk_write_rate: float | None
    net_receive_rate: float | None
    net_send_rate: float | None


def checked_interval(seconds: float) -> float:
    least, most = _INTERVALS
    if type(seconds) not in (int, float) or not least <= seconds <= most:
        raise UsageError(f"an interval is {least} to {most} seconds, not {seconds!r}.")
    return seconds


def vm_usage(now: RankUsage, before: RankUsage | None, state: str) -> VmUsage:
    new, old = now.counters, before.counters if before else None

    def rate(counter: Callable[[Counters], float | None]) -> float | None:
        if not new or not old or new.pid != old.pid or new.at <= old.at:
            return None
        last, first = counter(new), counter(old)
        if last is None or first is None:
            return None
        return round(max(last - first, 0) / (new.at - old.at), 1)

    return VmUsage(
        name=vm_name(now.rank),
        template=now.template,
        host=now.host,
        state=state,
        cpus=now.cpus,
        memory=now.memory,
        cpu_percent=rate(lambda it: 100 * it.cpu_seconds),
        cpu_seconds=round(new.cpu_seconds, 2) if new else None,
        resident_bytes=new.resident if new else None,
        disk_read_bytes=new.disk_read if new else None,
        disk_written_bytes=new.disk_written if new else None,
        net_received_bytes=new.net_received if new else None,
        net_sent_bytes=new.net_sent if new else None,
        disk_read_rate=rate(lambda it: it.disk_read),
        disk_write_rate=rate(lambda it: it.disk_written),
        net_receive_rate=rate(lambda it: it.net_received),
        net_send_rate=rate(lambda it: it.net_sent),
    )


class Usage(LauncherClient):
    def measure(self, interval: float = INTERVAL) -> list[VmUsage]:
        """Every VM, with its rates over the next `interval` seconds."""
        checked_interval(interval)
        before = self.read()
        time.sleep(interval)
        return self.compare(self.read(), before)

    def read(self) -> Reading:
        return {it.rank: it for it in self.ask(MeasureUsage([*range(self.job.vm_count)]))}

    def compare(self, now: Reading, before: Reading) -> list[VmUsage]:
        """The states are from the job's record, which takes no call to a scheduler."""
        job = self._jobs.directory(self.job).read() or self.job
        return [vm_usage(now[it], before.get(it), job.vm_state(it).value) for it in sorted(now)]
