"""What root takes from Slurm's account of a job, whatever the job's owner has written in it."""

import pytest
from hypothesis import given, strategies as st

from vclust.config.site_networks import Pool
from vclust.model.errors import Denied
from vclust.privileged.gres import allocated, gres_in

ADDRESSES = tuple(f"0000:0{n}:00.0" for n in range(4))
ACCOUNT = """\
JobId=7 JobName={name}
   Socks/Node=* NtasksPerN:B:S:C=0:0:*:* CoreSpec=*
   JOB_GRES=gpu:a100:5,nic:1
     Nodes=n[01-02] CPU_IDs=0-1 Mem=1024 GRES=gpu:a100:2(IDX:0,3)
     Nodes=n10 CPU_IDs=4 Mem=512 GRES=nic:1(IDX:2),gpu:a100:1(IDX:1)
   MinCPUsNode=1 MinMemoryCPU=512M MinTmpDiskNode=0
   Comment={comment}
"""
PIECES = ["\n", "   ", "JOB_GRES=", "gpu:4", "x", "\n     Nodes=n10 CPU_IDs=0 Mem=1 GRES="]
PIECES += ["gpu:4(IDX:0-3)", "Nodes=@all", "\r"]
FORGERIES = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)


def devices(gres, kind="gpu", vm_count=0):
    own = allocated(kind, Pool(ADDRESSES), gres, vm_count).addresses
    return [ADDRESSES.index(address) for address in own]


@pytest.mark.parametrize(("node", "wanted"), [("n02", [0, 3]), ("n10", [1]), ("n1", [])])
def test_each_host_finds_its_own_devices(node, wanted):
    assert devices(gres_in(ACCOUNT.format(name="x", comment="y"), node)) == wanted


@given(FORGERIES, FORGERIES)
def test_a_name_or_a_comment_gains_a_job_nothing(name, comment):
    text = ACCOUNT.format(name=name, comment=comment)
    if "JOB_GRES=" in name + comment:
        with pytest.raises(Denied):
            gres_in(text, "n10")
    else:
        assert devices(gres_in(text, "n10")) == [1]


@pytest.mark.parametrize(
    ("gres", "wanted"),
    [
        ("gpu:3(IDX:0-1,3)", [0, 1, 3]),
        ("gpu:a:1(IDX:2),gpu:b:1(IDX:0)", [0, 2]),
        ("vgpu:1(IDX:0),gpus:1(IDX:1),shard:gpu:1(IDX:2)", []),
        ("gpu:a(CNT:2),nic:1(IDX:0)", []),
        ("gpu:2(IDX:3-4)", [3]),
        ("", []),
    ],
)
def test_only_the_indexes_of_that_very_gres_count(gres, wanted):
    assert devices(gres) == wanted


def test_too_few_are_refused_with_what_to_ask_for():
    with pytest.raises(Denied, match=r"given the job 1\. Ask for --gres=gpu:2"):
        devices("gpu:1(IDX:0)", vm_count=2)
