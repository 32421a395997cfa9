"""Faults, power and rewinds, in a guest with systemd, cloud-init and sshd."""

import pytest

from tests.support.guests import templates

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
FACTS = "hostname; cat /etc/machine-id; ping -c1 -W30 vm1 >/dev/null"


def test_a_full_guest_is_cut_off_rewound_killed_and_shut_down(owner):
    def ssh(script):
        return owner.sh(f"vclust ssh vm0 'set -e; {script}'", timeout=300).out.split()

    templates(owner, "t: {image: debian, memory: 512M, warm: true}")
    owner.sh("vclust alloc --detach t,tiny", timeout=900)
    before = ssh(f"{FACTS}; echo 1 >file; sync")
    owner.sh("vclust snapshot take one && vclust net partition vm0 vm1")
    assert ssh("echo 2 >file; sync; ping -c1 -W1 vm1 >/dev/null || echo apart") == ["apart"]
    owner.sh("vclust rewind one")
    assert ssh(f"{FACTS}; sudo sysctl -q vm.drop_caches=3; cat file") == [*before, "1"]

    owner.sh("vclust run -w vm0 -- sh -c 'echo 3 >/lost' && vclust vm kill vm0")
    owner.sh("vclust vm start vm0", timeout=700)
    assert ssh(f"{FACTS}; cat file; [ ! -s /lost ]; echo 4 >file") == [*before, "1"]
    owner.sh("vclust vm shutdown vm0 && vclust ckpt ck", timeout=400)
    owner.sh("vclust alloc -d -r ck && vclust vm start vm0", timeout=700)
    assert ssh(f"{FACTS}; cat file") == [*before, "4"]
    owner.sh("vclust cancel")
