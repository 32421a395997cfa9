"""Real work passes through time limits and a preemption, and gives what one run gives."""

import json
from collections import Counter

import pytest

from tests.support.containers import small_system, write_image
from tests.support.user import eventually

from .work import BRIEF, DRIVE, SOLVE, read, through_limits_and_a_preemption

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

RING = r"""
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>
void *ucp_disconnect_nb(void *endpoint) { return NULL; } /* see schedulers/test_tasks.py */
int main(int count, char **words) {
    int rank;
    long own, sum = 1;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int step = 0; step < 1500; step++) {
        own = (sum * (rank + 3) + step) % 1000003;
        MPI_Allreduce(&own, &sum, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
        if (rank == 1) printf("%d %ld\n", step, sum), fflush(stdout);
        if (access("fast", F_OK)) usleep(100000);
    }
    while (access("fast", F_OK)) sleep(1);
    MPI_Finalize();
    return 5;
}
"""


def test_a_computation_with_a_connection_and_an_open_file(lab):
    write_image(lab.home / "app", small_system())
    lab.write("solve.sh", "PATH=/.vclust/bin\n" + SOLVE)
    lab.write("drive.sh", DRIVE.replace("nc ", "/.vclust/bin/nc "))
    batch = "vclust batch -N2 -p debug --image ./app --mount d:/d -E drive.sh -b solve.sh"
    lab.sh(f"touch d/fast; {batch} -W -e /dev/null -o /dev/null 2", 3)  # it has the first notices
    lab.sh(f"{batch} -W -o once 2", 3)
    lab.sh("mv d/result result; rm d/fast")
    job = lab.out(f"{batch} {BRIEF} --ckpt ck -o out 2")
    assert through_limits_and_a_preemption(lab, job) == "1"
    assert 0 < read(lab, "out").count("step") < 900
    lab.sh(f"touch d/fast; vclust wait {job}", 3)
    # The script's two streams meet in the file, in an order that no two runs share.
    for kind in ("-v", ""):
        lab.sh(f"cmp <(grep {kind} ^passed once) <(grep {kind} ^passed out)")
    assert lab.out("cmp result d/result && tail -1 result") == str(sum(n * n for n in range(901)))
    lab.sh("vclust image delete app")


def test_an_mpi_program(lab):
    lab.write("d/ring.c", RING)
    lab.write("d/drive.sh", "exec vclust task submit --mpi -c 2 --wait -o ring.out -- ./ring")
    batch = "cd d; vclust batch -N2 -p debug --boot-timeout 200 -E drive.sh -J ring"
    lab.sh(f"(cd d; mpicc.mpich -o ring ring.c; touch fast); {batch} -W hostfs:2", 1)
    (once,) = lab.json("vclust task list --json -J ring")
    lab.sh("mv d/ring.out once; rm d/fast")
    job = lab.out(f"{batch} -t 1 --ckpt-margin 0:35 --ckpt ../ck hostfs:2")
    through_limits_and_a_preemption(lab, job)
    assert 0 < read(lab, "d/ring.out").count("\n") < 1500
    lab.sh(f"touch d/fast; vclust wait {job}", 1)
    (task,) = lab.json(f"vclust task list --json -j {job}")
    assert (task["status"], task["attempts"], once["status"]) == (5, 1, 5)
    assert lab.out("cmp once d/ring.out && wc -l <once") == "1500"


def test_a_sweep_of_a_thousand_tasks(lab):
    task = "echo {0} >>/d/ran; echo {0}; [ -e /d/fast ] || usleep 300000; echo $(({0} * 2))\n"
    lab.write("sweep", "".join(task.format(n) for n in range(1, 1001)))
    lab.write("drive.sh", "vclust task submit --from sweep >/dev/null; vclust task wait")
    job = lab.out(f"vclust batch -N2 -p debug {BRIEF} --ckpt ck --mount d:/d -E drive.sh tiny:2")
    through_limits_and_a_preemption(lab, job)
    assert 0 < read(lab, "d/ran").count("\n") < 1000
    lab.sh("touch d/fast")
    eventually(lambda: lab.job(job)["exit_status"] is not None, 400)
    lab.sh(f"vclust wait {job}")
    numbers = range(1, 1001)
    assert sorted(map(int, read(lab, "d/ran").split())) == [*numbers]
    shown = lab.out(f"vclust task output -j {job}").split()
    assert shown == [str(n * factor) for n in numbers for factor in (1, 2)]
    (log,) = lab.home.glob("ck/tasks-*.jsonl")
    events = [json.loads(line) for line in log.read_text().splitlines()]
    counts = Counter((it["event"], it["id"]) for it in events if "id" in it)
    assert counts == {(event, n): 1 for event in ("submit", "start", "result") for n in numbers}
