"""Whole nodes, threads, limits on memory, Slurm's own order of hosts, and GPUs."""

import re

import pytest

from tests.support.lab.fixtures import lab_with
from tests.support.lab.second_cluster import CONFIGURATION
from tests.support.user import eventually

SHOW = "vclust show --json"
SHARED = "-p debug"  # the default partition gives whole nodes


def hosts(lab):
    return [vm["host"] for vm in lab.json("cat shown")["vms"]]


def charged(lab, options):
    """The MiB that Slurm sets aside for a cluster that runs."""
    job = lab.out(
        f"vclust alloc {options} -- sh -c '{SHOW} >shown; scontrol show job $SLURM_JOBID'"
    )
    number, unit = re.search(r" (?:Alloc)?TRES=\S*mem=([0-9.]+)([MG])", job).groups()
    return float(number) * (1024 if unit == "G" else 1)


def test_ranks_follow_slurms_order_of_hosts_and_not_the_alphabet(production):
    script = f"{SHOW} >shown; echo $SLURM_JOB_NODELIST $SLURM_TASKS_PER_NODE"
    assert (
        production.out(f"vclust alloc {SHARED} -w a,b -c2 host:5 -- sh -c '{script}'") == "b,a 4,1"
    )
    assert hosts(production) == [*"bbbba"]


@pytest.mark.parametrize("options", ["", f"{SHARED} --exclusive"])
def test_a_small_rank_runs_on_a_whole_node(production, options):
    assert charged(production, f"{options} --mem-per-cpu 1G host") == 1024 + 12 + 192


@pytest.mark.slow
def test_ranks_that_one_whole_node_cannot_hold_get_two(production):
    assert charged(production, "--mem-per-cpu 3G host:3") == 2 * (2 * (3072 + 12) + 192)
    assert len(set(hosts(production))) == 2


@pytest.mark.parametrize("size", [500, 5120])
def test_a_rank_on_a_core_of_two_threads_is_charged_once(production, size):
    assert charged(production, f"{SHARED} --mem-per-cpu {size} host") == size + 12 + 192


@pytest.mark.parametrize("count", [5, 6])
def test_ranks_past_the_memory_of_one_cpu_run(production, count):
    script = f"sh -c '{SHOW} >shown; srun echo task'"
    said = production.out(f"vclust alloc {SHARED} -N2 --mem-per-cpu 1500M host:{count} -- {script}")
    assert said.split() == ["task"] * count
    assert [vm["memory"] for vm in production.json("cat shown")["vms"]] == [1500] * count
    assert len(set(hosts(production))) == 2


def test_a_full_node_has_as_much_memory_as_the_limit_allows(production):
    production.write(
        ".config/vclust/templates.yaml", "whole:\n  inherits: tiny\n  full-node: true\n"
    )
    try:
        production.sh("VCLUST_QEMU=/none vclust alloc -J whole whole -- true", 125)
    finally:
        production.sh("rm .config/vclust/templates.yaml")
    (vm,) = production.json(f"{SHOW} -J whole")["vms"]
    assert (vm["cpus"], vm["memory"]) == (8, 8000 - 64 - 192)


@pytest.mark.slow
def test_a_job_for_another_cluster_is_sized_by_that_clusters_limit():
    with lab_with("second-cluster") as lab:
        far = f"SLURM_CONF={CONFIGURATION} "
        lab.as_root(f"echo MaxMemPerCPU=500 >>{CONFIGURATION}; {far} scontrol reconfigure")
        eventually(lambda: "= 500" in lab.as_root(f"{far} scontrol show config | grep MaxMemPer"))
        lab.write(".config/vclust/templates.yaml", "whole: {inherits: tiny, full-node: true}")
        lab.sh("SLURM_CLUSTERS=far VCLUST_QEMU=/none vclust alloc -J whole whole -- true", 125)
        (vm,) = lab.json(f"SLURM_CLUSTERS=far {SHOW} -J whole")["vms"]
        assert 3500 < vm["memory"] < 8 * 500


@pytest.mark.parametrize("options", [f"{SHARED} -N2 -c2 host:5", "-N2 host:4", "-N2 host:3"])
def test_each_host_rank_has_its_own_gpu(production, options):
    seen = "vclust run -- sh -c 'echo $(hostname):$CUDA_VISIBLE_DEVICES' | cut -d' ' -f2"
    found = production.out(f"vclust alloc --gpus-per-task=1 {options} -- {seen}").split()
    assert len(set(found)) == int(options[-1])
    assert all(re.fullmatch(r"host-.:[0-3]", entry) for entry in found)


@pytest.mark.slow
def test_ranks_share_the_gpus_that_were_asked_for_a_node(production):
    seen = "vclust run -- printenv CUDA_VISIBLE_DEVICES | cut -d' ' -f2"
    assert production.out(f"vclust alloc {SHARED} --gres=gpu:2 host:2 -- {seen}") == "0,1\n0,1"


@pytest.mark.slow
def test_the_same_holds_where_slurm_shows_each_hosts_share():
    with lab_with("dynamic-node", "gpus", "max-mem-per-cpu") as lab:
        test_ranks_follow_slurms_order_of_hosts_and_not_the_alphabet(lab)
        test_a_small_rank_runs_on_a_whole_node(lab, "--exclusive")
        test_ranks_past_the_memory_of_one_cpu_run(lab, 5)
        test_each_host_rank_has_its_own_gpu(lab, "-N2 -c2 host:5")
        test_each_host_rank_has_its_own_gpu(lab, "--exclusive -N2 host:3")
        # In the user's own allocation, salloc's task counts ignore the CPUs that Slurm has added.
        inner = f"vclust alloc --mem-per-cpu 1400M host:5 -- {SHOW} >shown"
        lab.sh(f"salloc -N2 -n5 --mem-per-cpu 1700M {inner}")
        assert len(hosts(lab)) == 5
