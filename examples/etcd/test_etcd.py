import json
import time
from pathlib import Path

import pytest

import vclust


def set_up(cluster):
    cluster["vm0"].wait_until_succeeds("etcdctl put colour blue", timeout=120)


cluster = vclust.fixture(compose=Path(__file__).with_name("compose.yaml"), setup=set_up)


def colour(vm):
    return vm.wait_until_succeeds("etcdctl get colour --print-value-only").strip()


def leader(vms):
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        for vm in vms:
            (answer,) = json.loads(vm.wait_until_succeeds("etcdctl endpoint status -w json"))
            if answer["Status"].get("leader") == answer["Status"]["header"]["member_id"]:
                return vm
    pytest.fail("none of them has become the leader")


def test_a_new_leader_takes_over_when_the_old_one_is_cut_off(cluster):
    old = leader(cluster)
    others = [vm for vm in cluster if vm != old]
    with cluster.net.partition(old, others):
        leader(others).wait_until_succeeds("etcdctl put colour green")
        old.fail("etcdctl put colour red")
    assert colour(old) == "green"


def test_an_acknowledged_write_survives_a_power_cut(cluster):
    cluster["vm1"].wait_until_succeeds("etcdctl put colour yellow")
    cluster.kill()
    cluster.start()
    assert colour(cluster["vm2"]) == "yellow"


@pytest.mark.parametrize("new", ["black", "white"])
def test_each_test_starts_from_the_same_state(cluster, new):
    assert colour(cluster["vm0"]) == "blue"
    cluster["vm0"].wait_until_succeeds(["etcdctl", "put", "colour", new])
