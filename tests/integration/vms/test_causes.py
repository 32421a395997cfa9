"""A job's end and a command's failure have a cause that a program can read."""

import json

from tests.support.guests import offline
from tests.support.user import eventually, processes


def test_a_script_that_is_lost_with_its_vm_gives_the_job_that_cause(vms):
    offline(vms).write("job.sh", "echo up; sleep 100")
    job = vms.sh("vclust batch -o out -b job.sh tiny:2").out.strip()
    eventually(lambda: "up" in (vms.home / "out").read_text(), 120)
    for qemu in processes("qemu-system", "vm0"):
        qemu.kill()
    ended = vms.json(f"vclust wait --json {job}", status=125)
    assert ended["cause"] == "qemu"
    assert ended["reason"].startswith("vm0 failed: QEMU was killed")
    error = vms.sh(f"VCLUST_JSON_ERRORS=1 vclust run -j {job} -- true", 2).err
    message = f"job {job} has ended: {ended['reason']}"
    assert json.loads(error) == {"cause": "qemu", "message": message}
