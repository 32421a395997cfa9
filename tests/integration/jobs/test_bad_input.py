"""One clear message, and nothing started."""

import re

import psutil
import pytest

from vclust.system.machine.resources import cgroup_headroom


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("vclust alloc tinny:2", "no template 'tinny'. Did you mean 'tiny'?"),
        ("vclust alloc tiny:0", "from 1 to 65000"),
        ("vclust alloc host:60000,host:5001", "limit of 65000"),
        ("vclust alloc", "say which VMs"),
        ("vclust alloc host true", "host -- true"),
        ("vclust alloc -J 'a b' host", "not a valid job name"),
        ("vclust alloc -J $'\\e[2J' host", "'\\x1b[2J' is not a valid job name"),
        ("vclust alloc -n4 host", "the definition gives the count"),
        ("vclust alloc -c0 host", "1 to 255 CPUs"),
        ("vclust alloc -t soon host", "--time: 'soon' is not a time"),
        ("vclust alloc --mem-per-cpu 16M tiny", "at least 128 MiB"),
        ("vclust alloc --backend locl host", "Did you mean 'local'?"),
        ("vclust alloc --core-set 0 host:2", "needs 2 cores"),
        ("vclust alloc --core-set 9999 host", "names core 9999"),
        ("vclust alloc --mount nowhere:/x tiny", "cannot mount nowhere: No such file"),
        ("vclust alloc --mount .:x tiny", "is not a mount"),
        ("vclust alloc --mount .:/x host", "--mount needs a VM"),
        ("vclust alloc --kernel /etc/passwd tiny", "is not a Linux kernel"),
        ("vclust alloc --kernel nothing tiny", "No such file"),
        ("vclust alloc --detach host -- true", "takes no command"),
        ("vclust alloc --wrong host", "No such option"),
        ("VCLUST_QEMU=/no/qemu vclust alloc tiny", "cannot find QEMU: /no/qemu"),
        ("VCLUST_QEMU=/bin/true vclust alloc tiny", "is not QEMU"),
        ("VCLUST_ETCD=/no/etcd vclust alloc tiny", "cannot find etcd: /no/etcd"),
        ("VCLUST_LOCAL_DIR=/tmp vclust alloc host", "choose another place"),
        ("vclust batch -b missing.sh host", "cannot read the script missing.sh"),
        ("vclust batch -E /dev/zero host", "limit of 4 MiB"),
        ("vclust batch -o no/out host", "there is no directory no"),
        ("echo true >s; vclust batch -E s -o s host", "it is the job's script"),
        ("vclust run --new host", "say what to run"),
        ("vclust run --new host -w vm1 -- true", "no VM 'vm1'"),
        ("vclust run --mount .:/x -- true", "needs --new"),
        ("vclust run --new host --env UNSET -- true", "UNSET is not set"),
        ("vclust aloc", "Did you mean 'alloc'?"),
        ("vclust alloc --detatch host", "No such option: --detatch. Did you mean '--detach'?"),
        ("vclust run --new tiny -v .:/work -- ls", "write: --mount .:/work"),
        ("vclust run --new tiny -w /work -- ls", "write: --cwd /work"),
        ("vclust run --new tiny -it sh", "No such option: -i. Did you mean '--pty'?"),
        ("vclust run --backend slurm --new tiny -e A=1 -- env", "Did you mean '--env'?"),
        ("vclust run -e A=1 -- env", "No such option: -e. Did you mean '--env'?"),
        ("vclust alloc --mem 1G tiny", "No such option: --mem. Did you mean '--mem-per-cpu'?"),
        ("vclust alloc -N2 host", "No such option: -N, without a scheduler"),
    ],
)
def test_refusal(user, command, message):
    result = user.sh(command, 2)
    assert message in result.err
    assert (result.out, result.err.count("\n")) == ("", 1)
    assert not (user.local / "etcd").exists()
    assert not list(user.root.rglob("jobs"))


def test_a_cluster_that_cannot_fit_is_refused_with_both_figures(user):
    error = user.sh("vclust alloc --mem-per-cpu 1T tiny:100", 2).err
    assert re.search(r"needs 102406.2 GiB of memory.* and [0-9.]+ [MG]iB is available", error)


def test_memory_promised_to_other_jobs_counts(user):
    memory = psutil.virtual_memory()
    share = min(memory.available, *cgroup_headroom(), memory.total) // 2
    job = user.detach(f"--mem-per-cpu {share >> 10}K host")
    rest = (memory.total - share >> 20) + 1
    error = user.sh(f"vclust alloc --mem-per-cpu {rest} host -- true", 2).err
    assert "is available" in error
    user.sh(f"vclust cancel {job}")


def test_alloc_inside_a_job_is_refused_but_not_after_it(user):
    assert "already inside vclust job 1" in user.sh("vclust alloc host -- vclust alloc host", 2).err
    assert len(user.json("vclust ps --ended --json")) == 1
    user.sh("VCLUST_JOB_ID=1 vclust alloc host -- true")


def test_host_ranks_need_no_qemu(user):
    user.sh("VCLUST_QEMU=/no/qemu VCLUST_BUSYBOX=/no/busybox vclust run --new host -- true")


def test_a_loose_or_linked_local_directory_is_refused(user):
    user.local.chmod(0o755)
    assert "has mode 755" in user.sh("vclust ps", 2).err
    user.local.chmod(0o700)
    assert "is a link" in user.sh("ln -s ../local l; VCLUST_LOCAL_DIR=l vclust ps", 2).err


def test_slurm_where_there_is_none_names_the_way_out(user):
    alloc = "PATH=${PATH%%:*} vclust alloc --backend slurm host -- true"
    assert "--backend local" in user.sh(alloc, 2).err


def test_an_edited_configuration_is_checked_again(user):
    user.configure("grace-period: 2\n")
    user.sh("vclust ps")
    path = user.configure("grace-periot: 2\n")
    assert f"{path}:1: grace-periot: there is no such setting" in user.sh("vclust ps", 2).err


def test_a_traceback_comes_only_with_v(user):
    assert "Traceback" in user.sh("vclust alloc -v nothing", 2).err
    assert "Traceback" not in user.sh("vclust alloc nothing -- ls -v", 2).err


def test_show_names_a_damaged_placement(user):
    job = user.job(user.sh("vclust alloc host -- printenv VCLUST_JOB_ID").out.strip())
    user.sh(f"echo rubbish >{job['directory']}/placement.json")
    assert "placement.json is missing or damaged" in user.sh(f"vclust show {job['id']}", 125).err
