"""Hosts that cannot give NAT. The guest is a boot sector, in a network namespace of its own."""

import pytest

from tests.support.guests import NO_SLIRP, templates
from tests.support.user import wrap_qemu

ALONE = "unshare --map-current-user --keep-caps --net"


@pytest.fixture
def owner(bare):
    bare.configure("grace-period: 1\n")
    templates(bare, "slirp: {inherits: quick, nat: user}\nclosed: {inherits: quick, nat: no}")
    return bare


def test_without_slirp_guests_boot_and_one_that_wants_it_is_told(owner):
    wrap_qemu(owner, before=NO_SLIRP)
    said = owner.sh(f"{ALONE} vclust alloc slirp,closed -- true").err
    assert f"slirp has no way out of its cluster, as {owner.home}/qemu has no user network" in said
    assert "closed has" not in said


@pytest.mark.slow
def test_guests_that_lack_a_way_out_for_one_reason_are_told_once(owner):
    wrap_qemu(owner, before=NO_SLIRP)
    templates(owner, "a: {inherits: quick, nat: user}\nb: {inherits: quick, nat: user}")
    said = owner.sh(f"{ALONE} vclust alloc a,b -- true").err
    assert "a, b have no way out of their cluster, as" in said and said.count("no way out") == 1


@pytest.mark.slow
def test_a_checkpoint_without_slirp_loads_anywhere_and_one_with_it_names_the_lack(owner):
    owner.sh("vclust alloc closed -- vclust ckpt with")
    wrap_qemu(owner, before=NO_SLIRP)
    assert "saved with QEMU's user network" in owner.sh("vclust alloc -r with -- true", 125).err
    owner.sh("vclust alloc closed -- vclust ckpt without; vclust alloc -r without -- true")
    owner.sh("env -u VCLUST_QEMU vclust alloc -r without -- true")


def test_without_a_default_route_a_guest_boots_and_is_told_if_passt_will_not_run(owner):
    """Debian 12's passt exits there. Later ones run, and leave nothing to tell."""
    probe = "python -c 'import os, socket; os.dup2(socket.socketpair()[0].detach(), 9);"
    probe += ' os.execlp("passt", "passt", "-f", "-4", "--fd", "9")\''
    is_refusing = bool(owner.sh(f"{ALONE} {probe}", None).returncode)
    said = owner.sh(f"{ALONE} vclust alloc quick -- true").err
    assert ("no way out of its cluster, as this host has no default route" in said) == is_refusing
