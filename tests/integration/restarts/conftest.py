import pytest

from tests.support import current_qemu
from tests.support.lab.fixtures import CONFIGURATION, checked, started
from tests.support.lab.profiles import Setting

PREEMPTING = Setting("preempting", "PreemptType=preempt/partition_prio PreemptMode=REQUEUE")


@pytest.fixture(scope="package")
def restarts_lab():
    """Jobs of `main` preempt those of `debug`. Its hosts have a QEMU that can save mounts."""
    with started(profile=[PREEMPTING]) as lab:
        lab.as_root("scontrol update partition=main PriorityTier=2")
        lab.as_root("scontrol update partition=debug GraceTime=60")
        qemu = current_qemu.install_in(lab)
        lab.write(".config/vclust/config.yaml", f"{CONFIGURATION}nat: no\nqemu: {qemu}\n")
        yield lab


@pytest.fixture
def lab(restarts_lab):
    with checked(restarts_lab):
        restarts_lab.sh("rm -rf ck d out* err* hook kill victim; mkdir d")
        yield restarts_lab
