"""`vclust key` on every backend: from the launcher's host, and from the job's others."""

from .test_contract import lab

__all__ = ["lab"]

SCRIPT = """
vclust key put plan north
vclust run -- sh -ec '
    if vclust key put --if-absent leader $VCLUST_RANK; then echo won; fi
    vclust key barrier all
    vclust key wait plan'
"""


def test_ranks_on_all_hosts_share_keys_and_a_barrier(lab):
    lab.write("keys.sh", SCRIPT)
    said = lab.out(f"{lab.attached} vclust alloc {lab.where} host:2 -- sh -e keys.sh")
    assert sorted(line.split()[1] for line in said.splitlines()) == ["north", "north", "won"]
