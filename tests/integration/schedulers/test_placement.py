"""What is asked of Slurm, and how ranks fit into what it grants."""

import json

import pytest

from vclust.batch.slurm.host_lists import parse_hosts

SHOW = "vclust show --json"


def hosts(shown):
    return [vm["host"] for vm in shown["vms"]]


def test_ranks_follow_slurms_uneven_task_counts_in_its_own_order(plain):
    script = f"{SHOW} >shown; scontrol show hostnames; echo $SLURM_TASKS_PER_NODE"
    *names, counts = plain.out(f"vclust alloc -N3 -c2 host:7 -- sh -c '{script}'").split()
    assert (names, counts) == (["r2n1", "r2n10", "r10n1"], "4,2,1")
    shown = json.loads((plain.home / "shown").read_text())
    assert hosts(shown) == ["r2n1"] * 4 + ["r2n10"] * 2 + ["r10n1"]


def test_host_lists_expand_as_slurm_expands_them(plain):
    for text in ("a[0010,0011],b5,c7", "r[2,10]n[1-2,10]", "n[8-11],n[098-100],x"):
        assert parse_hosts(text) == plain.out(f"scontrol show hostnames '{text}'").split()


def test_each_rank_has_cores_of_its_own_or_shares_them_with_one_notice(plain):
    cpus = "vclust run -- grep Cpus_allowed_list /proc/self/status | cut -f2"
    apart = plain.sh(f"vclust alloc -N1 host:2 -- {cpus}")
    assert (len(set(apart.stdout.split())), apart.stderr) == (2, "")
    assert all(word.isdigit() for word in apart.stdout.split())
    real = int(plain.out("nproc"))
    crowded = plain.sh(
        "vclust alloc -N2 -c4 host:4 -- sh -c 'scontrol show step; " + SHOW + " >shown'"
    )
    assert "CPUs=16 Tasks=2" in crowded.stdout
    assert crowded.stderr.count("share cores") == (real < 8)


@pytest.mark.parametrize(
    ("options", "sizes", "asked"),
    [
        ("", [256, 256], "512M"),
        ("--mem-per-cpu=1G", [1024, 1024], "1280M"),
        ("--mem=1536M", [256, 256], "1.50G"),
        ("--mem=0", [256, 256], "0"),
        ("--mem=700M", [184, 184], "700M"),
    ],
)
def test_a_hosts_vms_fit_the_jobs_memory(plain, options, sizes, asked):
    """A QEMU that is missing ends the job once it is placed, which saves booting."""
    alloc = f"VCLUST_QEMU=/none vclust alloc -J sized -N1 {options} tiny:2 -- true"
    assert "on r2n1, cannot find QEMU" in plain.sh(alloc, 125).stderr
    shown = plain.json(f"{SHOW} -J sized")
    assert [vm["memory"] for vm in shown["vms"]] == sizes
    assert plain.slurm(shown["id"], "MinMemory") == asked


def test_too_little_memory_is_refused_with_both_figures(plain):
    error = plain.sh("vclust alloc -N1 --mem=400M tiny:2 -- true", 2).stderr
    assert "need 832 MiB" in error
    assert "has 400 MiB" in error


def test_the_users_options_win_over_directives_and_those_over_the_sites(plain):
    site = "type: slurm\nsettings:\n  batch-args: [-p, debug, --comment=site, -t20, --mem=1G]\n"
    plain.write(".config/vclust/batch.yaml", site)
    plain.write(
        "job.sh",
        "#!/bin/sh\r\n\r\n#SBATCH -J 'my job' -c 2 # a comment\r\n"
        "#SBATCH --comment script -t 15\r\n#SBATCH -H\r\ntrue\r\n#SBATCH -p nowhere\r\n",
    )
    try:
        job = plain.out("vclust batch -b job.sh -t 10 --mem-per-cpu 100 host")
    finally:
        plain.sh("rm .config/vclust/batch.yaml")
    fields = ("Partition", "Comment", "TimeLimit", "Name", "cpus-per-task", "MinMemory")
    found = [plain.slurm(job, field) for field in fields]
    assert found == ["debug", "script", "10:00", "my job", "2", "202M"]
    plain.sh("vclust cancel -J 'my job'")


def test_an_allocation_holds_clusters_in_turn_and_is_never_cancelled(plain):
    script = f"""
        set -e
        vclust alloc host:3 -- sh -c '{SHOW} >first; srun -n4 hostname >own'
        vclust run --new host:5 -N1 -- true 2>&1 || echo status $?
        vclust alloc -d -c2 host:4 >/dev/null
        {SHOW} >second
        vclust alloc host -- true 2>&1 || echo status $?
        srun -N1 -n1 -w r10n1 vclust cancel
        vclust alloc -d host:2 >/dev/null
        vclust run -w vm1 -- hostname
        vclust cancel
        squeue -h -j $SLURM_JOB_ID -o %T
    """
    output = plain.out(
        "salloc -Q -N3 -n4 -c2 sh -c 'cat >script; sh script </dev/null'", feed=script
    )
    refusal, status, busy, *rest = output.splitlines()
    assert "have room for 4" in refusal
    assert "already holds a cluster" in busy
    assert [status, *rest] == ["status 2", "status 2", "host-r2n10", "RUNNING"]
    assert hosts(plain.json("cat first")) == ["r2n1", "r2n10", "r10n1"]
    assert hosts(plain.json("cat second")) == ["r2n1", "r2n1", "r2n10", "r10n1"]
    assert len(plain.out("cat own").split()) == 4


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("alloc -p nowhere host -- true", "nvalid partition"),
        ("batch --no-such-thing=1 host", "unrecognized option"),
        ("alloc --detatch host", "Did you mean '--detach'?"),
        ("batch --partiton=debug host", "Did you mean '--partition'?"),
        ("run -N2 -- hostname", "-N needs --new"),
        (
            "alloc -N9 host:9",
            "cannot start as asked: it needs 9 nodes, and the partition main",
        ),
        ("alloc -d host:99", "cannot start as asked: it needs 99 CPUs"),
        ("batch -p debug -t 60 host", "it needs 1:00:00, and the partition debug allows 30:00"),
        ("batch --wrap=true host", "--wrap cannot be passed on"),
        ("alloc -N1 : -N1 host -- true", "heterogeneous"),
        ("show -j 123+1", "heterogeneous"),
        ("alloc --core-set 0 host -- true", "local backend"),
        ("alloc --resource-set x tiny -- true", "plugin"),
    ],
)
def test_a_bad_request_is_refused_by_name(plain, command, cause):
    assert cause in plain.sh(f"vclust {command}", 2).stderr


def test_a_misspelt_option_is_refused_inside_an_allocation_and_a_rare_one_is_passed_on(plain):
    assert "'--detach'" in plain.sh("salloc -Q vclust alloc --detatch host", 2).stderr
    job = plain.out("vclust batch -J rare --wait --sockets-per-node=1 -o /dev/null host -- true")
    assert plain.slurm(job, "SCT").startswith("1:")
    assert plain.json("vclust show --json -j rare")["id"] == job


def test_a_job_that_slurm_has_backfilled_has_no_limit(plain):
    job = plain.out("vclust batch --hold -o /dev/null host")
    # Backfill writes that limit only if it is the first to reach the job.
    plain.as_root(f"scontrol update job {job} TimeLimit=365-0; scontrol release {job}")
    assert plain.await_state(job, "running")["time_limit"] is None
    plain.sh("vclust batch --hold --array=1-3 -o /dev/null host; vclust cancel --all")
    assert plain.json("vclust ps --json") == []
    assert "365-" not in plain.out("vclust ps --ended")
