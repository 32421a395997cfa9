"""Cards on a site's taps have offloads, and their checkpoints still move between networks."""

import pytest

from tests.support.conversation import CONVERSATION, OFFLOADS, TRANSFER, say

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def assert_transfers(site):
    sent, received = site.out(TRANSFER).splitlines()
    assert sent == received


def test_a_checkpoint_from_taps_goes_on_on_the_switch_and_back_on_taps(site):
    site.sh(f"vclust alloc -d -N2 --resource-set vxlan tiny:2 && {CONVERSATION}{say(40)}")
    assert site.out(OFFLOADS) == "11"
    assert all(site.processes(host, "qemu-system", "-incoming") for host in "ab"), "not clones"
    assert_transfers(site)
    site.sh("vclust ckpt first")
    for name, resource_set, total in (("first", "encrypted", "41"), ("second", "vxlan", "42")):
        site.sh(f"vclust alloc -d -N2 --resource-set {resource_set} -r {name}")
        assert bool(site.devices("a")) == (resource_set == "vxlan")
        assert (site.out(say(1)), site.out(OFFLOADS)) == (total, "11")
        assert_transfers(site)
        site.sh("vclust ckpt second" if name == "first" else "vclust cancel")
    site.as_root("chmod 600 /dev/net/tun", "c")
    try:
        error = site.sh("vclust alloc -w c --resource-set encrypted -r first -- true", 125).stderr
    finally:
        site.as_root("chmod 666 /dev/net/tun", "c")
    assert "it was saved on a site's network" in error
    assert "--resource-set" in error
    site.sh("rm -rf first second")


def test_a_checkpoint_from_the_switch_goes_on_on_taps_without_offloads(site):
    site.sh(f"vclust alloc -d -N2 tiny:2 && {CONVERSATION}{say(40)} && vclust ckpt plain")
    site.sh("vclust alloc -d -N2 --resource-set vxlan -r plain")
    assert (site.out(say(2)), site.out(OFFLOADS)) == ("42", "00")
    assert_transfers(site)
    site.sh("vclust cancel && rm -rf plain")
