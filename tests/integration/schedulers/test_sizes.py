"""What Slurm grants to VMs of different sizes, and that they work there."""

import pytest

from tests.integration.production.test_requests import granted
from tests.support.lab.fixtures import lab_with

TEMPLATES = """
big: {inherits: tiny, cpus: 4, memory: 4G}
fat: {inherits: tiny, memory: 700M}
wide: {inherits: tiny, cpus: 3}
"""
BIG, SMALL, HOST = 4096 + 64, 256 + 64, 192
SIZES = {"big": (4, 4096), "tiny": (1, 256)}


@pytest.fixture
def sized(plain):
    plain.write(".config/vclust/templates.yaml", TEMPLATES)
    return plain


def placed(lab, arguments, within=""):
    """Each host's grant, and its VMs. A missing QEMU ends a job once it is placed."""
    alloc = f"VCLUST_QEMU=/none {within} vclust alloc -J sized {arguments} -- true"
    assert "cannot find QEMU" in lab.sh(alloc, 125).stderr
    job = lab.job("sized")
    grants = granted(lab, job["id"])
    assert [(vm["cpus"], vm["memory"]) for vm in job["vms"]] == [
        SIZES[vm["template"]] for vm in job["vms"]
    ]
    for host, (cpus, memory) in grants.items():
        here = [vm for vm in job["vms"] if vm["host"] == host]
        assert 0 < sum(vm["cpus"] for vm in here) <= cpus
        assert sum(vm["memory"] + 64 for vm in here) + HOST <= memory
    return list(grants.values()), [vm["host"] for vm in job["vms"]]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("arguments", "grants"),
    [
        ("big,tiny:4", [(8, BIG + 4 * SMALL + HOST)]),
        ("-N2 tiny:2,big,tiny:2", [(4, BIG + HOST)] * 2),
        ("big:2,tiny:4", [(6, BIG + 2 * SMALL + HOST)] * 2),
        slow("-N3 big,tiny:8", [(4, BIG + HOST)] * 3),
        slow("-N2 big:2,tiny:8", [(8, BIG + 4 * SMALL + HOST)] * 2),
        slow("--ntasks-per-node=2 big:2,tiny:2", [(5, BIG + SMALL + HOST)] * 2),
        slow("--tasks-per-node=2 big:2,tiny:2", [(5, BIG + SMALL + HOST)] * 2),
        slow("-w r2n1,r10n1 big,tiny:4", [(4, BIG + HOST)] * 2),
        slow("--mem=7000 big,tiny:2", [(6, 7000)]),
        slow("--exclusive -N2 big,tiny:4", [(8, BIG + HOST)] * 2),
    ],
)
def test_slurm_grants_what_the_vms_need_together(sized, arguments, grants):
    assert placed(sized, arguments)[0] == grants


@pytest.mark.slow
def test_a_site_adds_only_whole_cores_and_the_cpus_that_its_memory_limit_calls_for():
    with lab_with("threads", "max-mem-per-cpu", "private-data") as lab:
        lab.write(".config/vclust/templates.yaml", TEMPLATES)
        assert placed(lab, "big,tiny")[0] == [(6, BIG + SMALL + HOST)]
        assert placed(lab, "big,tiny:4")[0] == [(8, BIG + 4 * SMALL + HOST)]
        assert placed(lab, "--mem=7000 big,tiny")[0] == [(8, 7000)]
        assert placed(lab, "-N2 big,tiny:4")[0] == [(6, BIG + HOST)] * 2


def test_an_allocation_of_just_enough_cpus_holds_them(sized):
    within = "salloc -Q -N2 --ntasks-per-node=4 --mem=5000"
    hosts = placed(sized, "tiny:2,big,tiny:2", within)[1]
    assert hosts.count(hosts[2]) == 1
    error = sized.sh(f"{within} vclust alloc big,tiny:5 -- true", 2).stderr
    assert "needs 9 CPUs, up to 4 for one VM" in error


@pytest.mark.slow
def test_ranks_that_are_not_in_blocks_talk_and_are_restored(either):
    either.write(".config/vclust/templates.yaml", TEMPLATES)
    ping = "vclust run -- sh -c 'for n in 0 1 2 3; do ping -c1 -W20 vm$n >/dev/null || exit; done'"
    for arguments in ("--boot-timeout 200 -N2 fat:2,tiny:2", "-N2 -r ck"):
        job = either.out(f"vclust alloc -d {arguments}")
        first, second, *rest = (vm["host"] for vm in either.job(job)["vms"])
        assert rest == [first, second] != [first, first]
        assert list(granted(either, job).values()) == [(2, 700 + 64 + SMALL + HOST)] * 2
        either.sh(ping)
        mark = "[ -e /mark ] || hostname >/mark; cat /mark"
        names = either.out(f"vclust run -- sh -c '{mark}' | sort").splitlines()
        assert names == [f"vm{n}: vm{n}" for n in range(4)]
        either.sh("vclust cancel; rm -r ck" if "-r" in arguments else "vclust ckpt ck")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["alloc", "batch -W -o out"])
def test_a_host_script_and_its_srun_have_a_task_for_each_rank(sized, command):
    sized.write("s.sh", "echo $SLURM_NTASKS $SLURM_TASKS_PER_NODE >said; srun echo task >>said")
    sized.sh(f"vclust {command} --boot-timeout 140 -N2 wide,host:3 -- sh s.sh")
    assert sized.out("cat said").split() == ["4", "1,3", *["task"] * 4]


@pytest.mark.slow
def test_scripts_among_unequal_vms_learn_their_cpus(sized):
    sized.write("cpus.sh", "#!/bin/sh\n#SBATCH -c 2\necho $SLURM_CPUS_PER_TASK $SLURM_NTASKS\n")
    sized.write("host.sh", sized.out("cat cpus.sh") + "\nsrun echo task\n")
    sized.sh(
        "vclust batch -W --boot-timeout 140 -o cpus -e /dev/null -b cpus.sh -E host.sh fat,tiny"
    )
    assert sorted(sized.out("cat cpus").split()) == ["2"] * 4 + ["task"] * 2
