"""A job's end and a command's failure have a cause that a program can read."""

import json

from tests.support.guests import offline
from tests.support.user import eventually, processes


def test_each_wait_that_fails_has_a_cause(user):
    user.configure("grace-period: 1\n")
    job = user.detach("host")
    for arguments, status, cause in (
        ("task submit --wait -- false", 1, "task"),
        ("task submit --wait --timeout 0.1 -- sleep 100", 1, "task"),
        ("task submit -- sleep 100 && vclust task wait --timeout 0.1", 124, "deadline"),
        ("wait --timeout 0.1", 124, "deadline"),
        ("run --timeout 0.1 -- sleep 100", 124, "deadline"),
        ("service start brief --settle 60 -- false", 1, "service"),
    ):
        said = user.sh(f"export VCLUST_JSON_ERRORS=1; vclust {arguments}", status).err
        assert json.loads(said.splitlines()[-1])["cause"] == cause
    user.sh(f"vclust cancel {job}")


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
