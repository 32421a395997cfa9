"""Under a login node's limits, vclust works or names the limit. No task suffers for a client."""

import pytest

from vclust.jobs.cluster_dir import LAUNCHER_SOCKET

CROWD = """
import concurrent.futures as cf, vclust
from vclust.jobs import launcher_link

launcher_link._BUSY_SECONDS = 0  # or each that is refused would first wait for room

def visit(number):
    cluster = vclust.connect()
    clusters.append(cluster)
    try:
        return cluster.submit("echo out") if number % 3 else cluster.run("sleep 2")
    except vclust.VclustError as error:
        assert "(ulimit -n)" in str(error)

clusters = []
with cf.ThreadPoolExecutor(300) as pool:
    found = list(pool.map(visit, range(300)))
futures = [it for it in found if isinstance(it, cf.Future)]
assert all(it.ok for it in found if isinstance(it, vclust.RunResult))
for future in cf.as_completed(futures, 100):
    assert future.result().ok
    clusters[[it._tasks for it in clusters].index(future._tasks)].close()
for cluster in clusters:
    cluster.close()
print(len(futures), found.count(None))
"""


def test_clients_past_the_limit_on_files_are_refused_and_harm_no_task(user):
    job = user.sh("ulimit -n 256; vclust alloc -d host:2").out.strip()
    user.sh("yes 'sleep 0.05; echo out' | head -100 | vclust task submit --from -", None)
    queued, refused = map(
        int, user.sh("ulimit -Sn hard; python -", feed=CROWD.encode()).out.split()
    )
    assert queued > 0 < refused
    assert user.json("vclust task wait --json")["succeeded"] == 100 + queued
    assert {task["attempts"] for task in user.json("vclust task list --json")} == {1}
    user.sh(f"vclust cancel {job}")


def test_a_client_past_the_limit_that_is_slow_to_ask_is_told_so_too(user):
    job = user.sh("ulimit -n 160; vclust alloc -d host").out.strip()
    said = user.python(f"""
import glob, socket
(path,) = glob.glob("{user.local}/clusters/*/{LAUNCHER_SOCKET}")
clients = [socket.socket(socket.AF_UNIX) for _ in range(85)]
for client in clients:
    client.connect(path)
print(clients[-1].makefile().read())
""")
    assert "(ulimit -n)" in said
    user.sh(f"vclust cancel {job}")


@pytest.mark.parametrize("limit", ["u 30", "u 5", "n 12", "v 1000000", "d 100000", "f 1000"])
def test_a_limit_that_is_too_low_is_named(user, limit):
    result = user.sh(f"ulimit -{limit}; exec vclust run --new host -- true", None)
    assert result.returncode in (2, 125), result.err
    assert f"(ulimit -{limit[0]})" in result.err


def test_the_limits_that_login_nodes_commonly_set_are_enough(vms):
    used = "$(ps -Lu $UID --no-headers | wc -l)"
    limits = f"-u $(({used} + 100)) -n 256 -v 8000000 -t 600 -f 10000000"
    vms.sh(f"ulimit {limits}; vclust alloc tiny,host -- vclust task submit -W -- true")
