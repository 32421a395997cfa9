"""The handles on VMs, and the pytest plugin, as a user's own tests see them."""

import re

import pytest

from tests.support.accounts import CHECKOUT
from tests.support.guests import offline

PYTEST = "python -m pytest -p no:cacheprovider"
STACK = """
services:
  db: {<<: *base, command: "httpd -f -vv -p 8000 -h /seed", volumes: ["data:/seed"]}
  app: {<<: *base, command: sleep 999}
volumes: {data: }
"""
TESTS = """
import pickle, time
import pytest, vclust

def set_up(cluster):
    cluster["db"].succeed("echo clean >/seed/state; echo from the set-up >/dev/console")
    with open("boots", "a") as boots:
        boots.write("boot\\n")

cluster = vclust.fixture(compose="shop/compose.yaml", setup=set_up)
FETCH = "timeout 20 wget -qO- http://db:8000/state"

def test_handles(cluster):
    db, app = cluster["db"], cluster["app"]
    assert [*cluster] == [db, app] == [cluster[0], pickle.loads(pickle.dumps(app))]
    assert (db.name, db.address, db.state) == ("vm0", "10.200.0.1", "running")
    db.wait_for_port(8000)
    assert app.wait_until_succeeds(FETCH) == "clean\\n"
    assert app.fail("echo no; exit 3") == "no\\n"
    with pytest.raises(vclust.CommandFailed, match=r"(?s)vm1, `.*` failed: status 3.*why"):
        app.succeed("echo why >&2; exit 3")
    with pytest.raises(vclust.CommandFailed, match="was to fail, and succeeded"):
        app.fail("true")
    with pytest.raises(TimeoutError, match="nothing in vm1 listens on port 81"):
        app.wait_for_port(81, timeout=0)
    with pytest.raises(TimeoutError, match="did not succeed in 0.1 s"):
        app.wait_until_succeeds("false", timeout=0.1)
    assert app.wait_until_fails("echo try; test ! -e /tried && touch /tried") == "try\\n"
    with pytest.raises(TimeoutError, match="did not fail in 0.1 s"):
        app.wait_until_fails("true", timeout=0.1)
    with app.clock(3600):
        assert int(app.succeed("date +%s")) > time.time() + 3000
    assert int(app.succeed("date +%s")) < time.time() + 600
    with app.pause():
        assert (app.state, [*cluster.run_all("true")]) == ("paused", ["vm0"])
    with app.kill(), pytest.raises(vclust.CommandFailed, match="did not run: vm1 was killed"):
        app.fail("true")
    app.succeed("echo from an earlier test >/dev/console")
    cluster.snapshot("own")
    cluster.submit("sleep 999")

def test_that_fails(cluster):
    db, app = cluster["db"], cluster["app"]
    assert db.console == ""
    app.succeed(f"{FETCH}; echo last words >/dev/console")
    db.succeed("echo dirty >/seed/state; sync")
    cluster.net.partition(db, app)
    db.kill()
    app.succeed("exit 7")

def test_from_the_same_state(cluster):
    assert cluster["app"].succeed(FETCH) == "clean\\n"
    assert (cluster.net.faults(), [it.name for it in cluster.snapshots()]) == ([], ["pytest"])
"""
PLAIN = """
import sys
def test_nothing_else_is_loaded(pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("vclust")
    assert [it for it in sys.modules if it.startswith("vclust.")] == ["vclust.pytest_plugin"]
"""
WORKERS = """
import pytest, vclust

cluster = vclust.fixture(compose="shop/compose.yaml")

@pytest.mark.parametrize("number", range(6))
def test_each(cluster, number):
    cluster["db"].succeed("mkdir /seed/once")
    with open("jobs", "a") as jobs:
        jobs.write(f"{cluster.job_id}\\n")
"""
ENDED = """
import pytest, vclust

cluster = vclust.fixture("tiny")
missing = vclust.fixture("nothing-such")

def test_that_ends_the_job(cluster):
    vclust.Jobs().cancel(cluster.job_id)

def test_after_it(cluster):
    cluster[0].succeed("true")

@pytest.mark.parametrize("number", range(2))
def test_without_a_cluster(missing, number):
    pass
"""


def test_a_stack_boots_once_and_a_failure_shows_what_that_test_did(owner):
    owner.compose(STACK)
    owner.write("test_shop.py", TESTS)
    report = owner.sh(f"{PYTEST} test_shop.py", 1, timeout=280).out
    assert "1 failed, 2 passed" in report, report
    assert "CommandFailed: in vm1, `exit 7` failed: status 7" in report
    sections = dict(re.findall(r"(?ms)^-+ vclust cluster: (.*?) -+\n(.*?)(?=^[-=]{3})", report))
    timeline = sections["events and faults"].splitlines()
    events = [line[20:] for line in timeline if "vm" in line]  # after each one's time
    assert events == ["network fault 1: partition vm0 | vm1", "vm0 was killed"]
    assert sections["console of vm1 (app)"] == "last words\n"
    assert "url:/state" in sections["service db in vm0"]
    assert (owner.home / "boots").read_text() == "boot\n"
    assert owner.json("vclust volume list --json") == []


def test_the_plugin_loads_nothing_in_other_projects(user):
    user.write("test_other.py", PLAIN)
    assert "1 passed" in user.sh(f"{PYTEST} test_other.py").out


@pytest.mark.slow
def test_each_worker_of_xdist_has_a_cluster_and_volumes_of_its_own(owner):
    owner.compose(STACK)
    owner.write("test_workers.py", WORKERS)
    assert "6 passed" in owner.sh(f"{PYTEST} -n2 --basetemp=tmp test_workers.py", timeout=280).out
    assert len({*(owner.home / "jobs").read_text().split()}) == 2
    assert owner.json("vclust volume list --json") == []


@pytest.mark.slow
def test_an_ended_cluster_starts_anew_and_one_that_cannot_start_says_why(vms):
    offline(vms).write("test_ended.py", ENDED)
    report = vms.sh(f"{PYTEST} test_ended.py", 1).out
    assert "2 passed, 1 warning, 2 errors" in report
    assert report.count("\nthe cluster `missing` has failed to start: there is no") == 2


def test_the_guide_prints_the_example():
    guide = (CHECKOUT / "doc/guide/testing.md").read_text()
    for name in ("compose.yaml", "test_etcd.py"):
        assert (CHECKOUT / "examples/etcd" / name).read_text() in guide
