"""Templates and checkpoints on Slurm, from the login node."""

import shutil

import pytest

from tests.integration.checkpoints.test_checkpoints import CONVERSATION, say
from tests.integration.checkpoints.test_restores import COUNT
from tests.support import release
from tests.support.guests import boot_sector_disk
from tests.support.user import TWO_CPUS


@pytest.mark.parametrize(
    "either", [pytest.param("plain", marks=pytest.mark.slow), "site"], indirect=True
)
def test_a_checkpoint_is_restored_on_other_hosts(either):
    first, second, third = either.nodes
    either.sh(f"vclust alloc -d -p debug {TWO_CPUS} -N2 -w {first},{second} tiny:2")
    assert either.out(CONVERSATION + say(40)) == "40"
    assert "shares" in either.sh("vclust ckpt /tmp/ck", 2).stderr
    either.sh("vclust ckpt ck")
    job = either.out(f"vclust alloc -d -r ck -N2 -w {second},{third}")
    assert either.out(say(2)) == "42"
    assert [vm["host"] for vm in either.job(job)["vms"]] == [second, third]
    assert either.slurm(job, "Partition") == "debug"
    either.sh("vclust cancel; rm -r ck")


def test_a_job_that_the_earlier_release_left_in_the_queue_starts(plain):
    release.install()
    shutil.copytree(release.SOURCE, plain.home / "earlier", dirs_exist_ok=True)
    (plain.home / "earlier").chmod(0o755)
    old = "cd earlier; /opt/vclust/bin/python -m vclust"  # whose script runs what is installed
    # It cannot download its kernel here, and takes today's under its own key.
    plain.sh("cd .cache/vclust/kernels; [ -e package ] || cp -a package-3 package")
    job = plain.out(f"{old} batch -H -o ~/old.out tiny,host -- vclust run -- echo up")
    assert plain.job(job)["reason"] == "JobHeldUser"
    plain.sh(f"scontrol release {job}; vclust wait {job} || ! cat old.out")
    assert plain.out("sort old.out | grep ^vm").splitlines() == ["vm0: up", "vm1: up"]
    shutil.rmtree(plain.home / "earlier")


@pytest.mark.slow
def test_templates_of_different_sizes_and_whole_nodes(plain):
    text = "big: {inherits: tiny, cpus: 3, memory: 1G}\nall: {inherits: tiny, full-node: yes}"
    plain.write(".config/vclust/templates.yaml", text)
    for definition, sizes in (("big,tiny", [(3, 1024), (1, 256)]), ("all:2", [(8, 7936)] * 2)):
        plain.sh(f"VCLUST_QEMU=/none vclust alloc -J sized {definition} -- true", 125)
        assert [(vm["cpus"], vm["memory"]) for vm in plain.job("sized")["vms"]] == sizes


@pytest.mark.slow
def test_restores_that_are_chained_by_dependency_each_go_on_from_the_last(plain):
    plain.write("first", "vclust run -- sh -c 'echo 0 >/n' && vclust ckpt ck")
    plain.write("count", COUNT)
    plain.sh("vclust alloc tiny -- sh first")
    jobs = [plain.out("vclust batch --hold -r ck -E count")]
    for _ in range(2):
        jobs.append(plain.out(f"vclust batch --dependency afterok:{jobs[-1]} -r ck -E count"))
    plain.sh(f"scontrol release {jobs[0]}")
    for number, job in enumerate(jobs):
        assert plain.out(f"vclust wait {job} && grep -x '[0-9]' vclust-{job}.out") == str(number)
    assert len(list(plain.home.glob("ck/files-*"))) == 1
    plain.sh("rm -r ck")


def test_a_queued_job_keeps_its_deleted_image(plain):
    (plain.home / "bare.raw").write_bytes(boot_sector_disk())
    plain.write(".config/vclust/templates.yaml", "t: {image: bare, cloud-init: no, nat: no}")
    job = plain.out("vclust image import bare.raw bare >/dev/null && vclust batch --hold t -- true")
    plain.sh(f"vclust image delete bare; vclust gc; scontrol release {job} && vclust wait {job}")
