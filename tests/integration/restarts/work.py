"""Work for jobs that start several times, and ways to follow them."""

from tests.support.user import eventually

# vm1 keeps a sum, and answers on one connection.
SERVER = "nc -l -p 7000 -e sh -c 's=0; while read n; do echo $((s += n * n)); done'"
# It is slow until the file `fast` is there, and does not end before that.
SOLVE = """
mkfifo /to /from
(until nc vm1 7000 <&3 >&4 2>/dev/null; do sleep 1; done) 3<>/to 4<>/from &
exec 3>/to 4</from 5>/d/result
for i in $(seq 900); do
    echo $i >&3; read sum <&4
    echo step $i: $sum; echo $sum >&5
    [ $((i % 100)) != 0 ] || echo passed $i >&2
    [ -e /d/fast ] || usleep 100000
done
until [ -e /d/fast ]; do sleep 1; done
exit 3
"""
DRIVE = f"set -e; vclust service start sums -w vm1 -- {SERVER} >/dev/null 2>&1"
# A minute is Slurm's shortest limit. With this margin a start has a few seconds.
BRIEF = "-t 1 --ckpt-margin 0:48"


def read(lab, name):
    return path.read_text() if (path := lab.home / name).exists() else ""


def restarts(lab, job):
    return int(lab.slurm(job, "RestartCnt"))


def await_start(lab, job, count):
    """Return the job once it runs, after that many restarts."""

    def running():
        assert lab.job(job)["exit_status"] is None, lab.job(job)
        return restarts(lab, job) >= count and (now := lab.job(job))["state"] == "running" and now

    return eventually(running, 240)


def through_limits_and_a_preemption(lab, job):
    """Three time limits, with a change of hosts, and then a preemption."""
    first = {vm["host"] for vm in await_start(lab, job, 0)["vms"]}
    lab.as_root(f"scontrol update node={min(first)} state=drain reason=test")
    try:
        assert len(first | {vm["host"] for vm in await_start(lab, job, 1)["vms"]}) == 3
    finally:
        lab.as_root(f"scontrol update node={min(first)} state=resume")
    eventually(lambda: restarts(lab, job) == 3, 240)
    lab.as_root(f"scontrol update job={job} TimeLimit=20")
    await_start(lab, job, 3)
    lab.sh("sbatch -N3 --exclusive -o /dev/null --wrap true")
    await_start(lab, job, 4)
    logs = "cat .local/state/vclust/slurm/runs/*/logs/vclust.log"
    return lab.out(f"{logs} | grep -c 'saved on preemption'")
