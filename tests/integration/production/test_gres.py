"""The GRES that vclust asks for a resource set's devices. These hosts have no IOMMU."""

import shlex

import pytest

from tests.support.iommu.steps import step
from tests.support.lab.fixtures import lab_with

pytestmark = pytest.mark.slow
NOWHERE = ", ".join(f"ffff:ff:1f.{n}" for n in range(4))
RESOURCES = f"""
one: {{devices: {{gpu: {{addresses: [{NOWHERE}]}}}}}}
two: {{devices: {{gpu: {{addresses: [{NOWHERE}], count: 2}}}}}}
"""
NO_IOMMU = "at the stage devices: this host has no IOMMU"


@pytest.fixture(scope="module")
def lab():
    with lab_with("gpus", plugin=True) as lab:
        lab.put("/etc/vclust/resources.yaml", RESOURCES)
        for node in lab.nodes:
            lab.as_root("! cd /sys/kernel/iommu_groups || mount -t tmpfs none $PWD", node)
        yield lab


@pytest.mark.parametrize(
    ("arguments", "hosts", "gres"),
    [
        ("--resource-set one tiny:3", 1, "gpu:3"),
        ("--resource-set one tiny:6", 2, "gpu:3"),
        ("--resource-set two tiny:3", 3, "gpu:2"),
        ("--resource-set one -c4 tiny:4", 2, "gpu:2"),
        ("--resource-set one -N2 tiny:3", 2, "gpu:2"),
        ("--resource-set two host:2,tiny", 1, "gpu:2"),
        ("--resource-set one --gres=gpu:4 -N1 tiny", 1, "gpu:4"),
    ],
)
def test_each_vm_has_its_gres_on_the_fewest_hosts(lab, arguments, hosts, gres):
    assert NO_IOMMU in lab.sh(f"vclust alloc {arguments} -- true", 125).stderr
    lab.await_nodes()  # of a job that is completing, squeue counts only the nodes that are left
    last = lab.out("squeue -h -t all -S i -o '%D %b' | tail -1")
    assert last == f"{hosts} gres:{gres}"


def test_host_ranks_alone_get_no_gres(lab):
    assert lab.out("vclust alloc --resource-set one host -- squeue -h -t R -o %b") == "N/A"


def test_in_an_allocation_vms_go_where_the_devices_are(lab):
    cluster = "vclust alloc --resource-set one tiny:4 -- true"
    # Three on one host and one on the other is the only way, which the tasks' layout is not.
    holder = lab.start("salloc -w b --gres=gpu:3 -n1 sh -c 'echo up; cat'", "bob")
    holder.stdout.readline()
    options = "-w a,b -N2 --ntasks-per-node=3"
    assert NO_IOMMU in lab.sh(f"salloc {options} --gpus=4 {cluster}", 125).stderr
    lab.finish(holder)
    error = lab.sh(f"salloc {options} --gres=gpu:1 {cluster}", 125).stderr
    assert "need 2 `gpu` devices, and Slurm has given the job 1" in error


def test_a_job_gets_no_more_than_its_gres_whatever_it_says(lab):
    def refusal(options, variables="", vms=1):
        return lab.sh(f"{variables} {step('one', f'-w a {options}', vms=vms)}", 1).stderr

    assert NO_IOMMU in refusal("--gres=gpu:2", vms=2)
    assert "need 2 `gpu` devices, and Slurm has given the job 1" in refusal("--gres=gpu:1", vms=2)
    variables = "SLURM_JOB_GPUS=0 SLURM_STEP_GPUS=0 SLURMD_NODENAME=b"
    assert "has given the job 0" in refusal("", variables)
    line = "\n     Nodes=a CPU_IDs=0 Mem=512 GRES=gpu:2(IDX:0-1)\n"
    assert "has given the job 0" in refusal(f"--job-name={shlex.quote(line)}")
    block = f"\n   JOB_GRES=gpu:2{line}"
    assert "is there twice" in refusal(f"--job-name={shlex.quote(block)}")


def test_each_task_of_an_array_has_its_own_gres(lab):
    options = "--wait --array=0-1 -w a --gres=gpu:1 -o task%a"
    lab.sh(f"sbatch {options} --wrap={shlex.quote(step('one', ''))}", 1)
    assert lab.out("cat task0 task1; rm task?").count(NO_IOMMU) == 2


def test_a_backend_without_a_helper_refuses_the_set(lab):
    error = lab.sh("vclust alloc --backend local --resource-set one tiny -- true", 2).stderr
    assert "The backend local has neither here" in error
