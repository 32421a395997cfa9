"""Templates and checkpoints on Slurm, from the login node."""

import pytest

from tests.system.guests.test_checkpoints import CONVERSATION, say


@pytest.mark.parametrize(
    "either", [pytest.param("plain", marks=pytest.mark.slow), "site"], indirect=True
)
def test_a_checkpoint_is_restored_on_other_hosts(either):
    first, second, third = either.nodes
    either.sh(f"vclust alloc -d -p debug -c2 -N2 -w {first},{second} tiny:2")
    assert either.out(CONVERSATION + say(40)) == "40"
    assert "shares" in either.sh("vclust ckpt /tmp/ck", 2).stderr
    either.sh("vclust ckpt ck")
    job = either.out(f"vclust alloc -d -r ck -N2 -w {second},{third}")
    assert either.out(say(2)) == "42"
    assert [vm["host"] for vm in either.job(job)["vms"]] == [second, third]
    assert either.slurm(job, "Partition") == "debug"
    either.sh("vclust cancel; rm -r ck")


@pytest.mark.slow
def test_templates_of_different_sizes_and_whole_nodes(plain):
    text = "big: {inherits: tiny, cpus: 3, memory: 1G}\nall: {inherits: tiny, full-node: yes}"
    plain.write(".config/vclust/templates.yaml", text)
    for definition, sizes in (("big,tiny", [(3, 1024), (1, 256)]), ("all:2", [(8, 7936)] * 2)):
        plain.sh(f"VCLUST_QEMU=/none vclust alloc -J sized {definition} -- true", 125)
        assert [(vm["cpus"], vm["memory"]) for vm in plain.job("sized")["vms"]] == sizes
