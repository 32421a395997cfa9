"""A host with several NUMA nodes, which is a `hostfs` VM. Its user's own vclust runs in it."""

import json
import shlex
from contextlib import contextmanager

from . import current_qemu
from .guests import THREAD_FOR_EACH_CPU, boot_sector_disk, templates, with_9p
from .user import wrap_qemu

NODE_SIZE = 1024  # MiB
_ENVIRONMENT = (
    "env -u VCLUST_JOB_ID -u VCLUST_JOB_DIR -u VCLUST_QEMU VCLUST_LOCAL_DIR=/tmp/inner/local "
    "XDG_CONFIG_HOME=$PWD/config XDG_STATE_HOME=/tmp/inner/state XDG_DATA_HOME=/tmp/inner/data"
)
_CONFIG = "nat: false\nboot-timeout: 900\netcd-idle-time: 900\n"
_CALM_ETCD = '#!/bin/sh\nexec etcd "$@" --heartbeat-interval=1000 --election-timeout=5000'
_TEMPLATES = "bare: {image: bare, cloud-init: no, memory: 128}"
# For each QEMU: the CPUs of its main thread and of each virtual CPU, and its guest's memory.
_LOOK = r"""
import json, os, re, subprocess, psutil
(qemu,) = (it for it in psutil.process_iter() if it.name().startswith("qemu-system"))
cpus = subprocess.check_output("vclust vm monitor vm0 info cpus".split(), text=True)
threads = [qemu.pid, *map(int, re.findall(r"thread_id=(\d+)", cpus))]
own, *virtual = (sorted(os.sched_getaffinity(it)) for it in threads)
rows = {int(row.split()[0], 16): row for row in open(f"/proc/{qemu.pid}/numa_maps")}
memory = []
for region in qemu.memory_maps(grouped=False):
    if region.size >> 20 in SIZES and region.perms.startswith("rw-"):
        row = rows[int(region.addr.partition("-")[0], 16)]
        nodes = sorted(map(int, re.findall(r" N(\d+)=", row)))
        memory.append([row.split()[1], region.size >> 20, nodes])
print(json.dumps({"own": own, "virtual": virtual, "memory": sorted(memory)}))
"""


def two_nodes(*more, cpus_of_each=("0-3", "4-7")):
    """QEMU's arguments for node 0, and for node 1, which is 21 away."""
    arguments = [*more]
    for node, cpus in enumerate(cpus_of_each):
        arguments += ["-object", f"memory-backend-ram,id=m{node},size={NODE_SIZE}M"]
        arguments += ["-numa", f"node,cpus={cpus},memdev=m{node}"]
    return [*arguments, "-numa", "dist,src=0,dst=1,val=21"]


class NumaHost:
    def __init__(self, user, job):
        self._user, self._job = user, job
        self.directory = user.home / "work"  # it is shared with the user's real host

    def as_root(self, script, **options):
        run = f"cd work; vclust run -j {self._job} -- bash -ec {shlex.quote(script)}"
        return self._user.sh(run, timeout=1500, **options)

    def sh(self, script, before="", **options):
        """Run a script as the user. Root runs `before` in the same process."""
        account = self._user.account
        switch = f"setpriv --reuid={account.uid} --regid={account.gid} --clear-groups"
        line = f"{before}\nexec {switch} {_ENVIRONMENT} bash -ec {shlex.quote(script)}"
        return self.as_root(line, **options)

    def templates(self, text):
        self._user.write("work/config/vclust/templates.d/more.yaml", text)

    def look(self, *sizes, alloc="", before=""):
        """Where the one VM runs, and the policy, size and nodes of its blocks of these MiB.

        With arguments for `alloc`, that is a new VM.
        """
        script = f"vclust alloc {alloc} -- python -" if alloc else "python -"
        return json.loads(self.sh(script, before, feed=f"SIZES = {sizes}{_LOOK}".encode()).out)


@contextmanager
def numa_host(user, cpu_model, arguments, threads="single"):
    with_9p(user)
    if threads == "multi":
        user.env |= current_qemu.environment()
    # With a thread each, CPUs that outnumber the machine's would spin for each other.
    wrap_qemu(user, before=f'set -- "${{@/tb-size=32/tb-size=512,thread={threads}}}"')
    user.sh("sed -i 1s/sh/bash/ qemu")
    outer = {"inherits": "hostfs", "cpus": 8, "memory": 2 * NODE_SIZE, "cpu-model": cpu_model}
    templates(user, json.dumps({"outer": outer | {"custom-args": arguments}}))
    etcd = user.write("work/etcd", _CALM_ETCD, 0o755)
    qemu = user.write("work/qemu", THREAD_FOR_EACH_CPU, 0o755)
    user.write("work/config/vclust/batch.yaml", "type: local\n")
    user.write("work/config/vclust/config.yaml", f"{_CONFIG}etcd: {etcd}\nqemu: {qemu}")
    user.write("work/config/vclust/templates.yaml", _TEMPLATES)
    user.write("work/bare.raw", boot_sector_disk())
    job = user.sh(
        "cd work; vclust alloc -d --cold --boot-timeout 300 outer", timeout=400
    ).out.strip()
    try:
        host = NumaHost(user, job)
        host.sh("mkdir /tmp/inner; vclust image import bare.raw bare")
        yield host
    finally:
        user.sh(f"vclust cancel {job}")
