"""`vclust key`, against a real etcd."""

import json

import pytest

from tests.support.user import processes


@pytest.fixture
def inside(user):
    job = user.env["VCLUST_JOB_ID"] = user.detach("host:3")
    yield user
    user.sh(f"vclust cancel {job}")


def test_values_come_back_as_they_were_put_and_conditions_hold(inside):
    value = b"two\nlines \xff\0\n"
    inside.sh("vclust key put --ttl 2 brief && vclust key put 'a b/é' -", feed=value)
    assert inside.sh("vclust key get 'a b/é'").stdout == value
    first = inside.json("vclust key put --json --if-absent n 1")["revision"]
    inside.sh("vclust key put --if-absent n 2", 1)
    inside.sh(f"vclust key put --if-revision {first} n 3")
    inside.sh(f"vclust key delete --if-revision {first} n", 1)
    (found,) = inside.json("vclust key list --json n")
    assert (found["key"], found["value"], found["revision"] > first) == ("n", "3", True)
    inside.sh("vclust key delete --prefix a; while vclust key get brief; do sleep 0.5; done")
    assert inside.sh("vclust key list").out.split()[3::2] == ["n", "3"]
    assert "1 MiB" in inside.sh("vclust key put large -", 2, feed=bytes(2 << 20)).err
    assert "is not a key" in inside.sh("vclust key get $'a\\nb'", 2).err


def test_ranks_elect_one_leader_and_meet_at_a_barrier_again_and_again(inside):
    script = """
        if vclust key put --if-absent leader $VCLUST_RANK; then echo won; fi
        for round in 1 2; do touch $round.$VCLUST_RANK; vclust key barrier gate; ls $round.*; done
    """
    assert "1 of 3 reached" in inside.sh("vclust key barrier --timeout 0.1 gate", 124).err
    lines = [line.split()[1] for line in inside.lines(f"vclust run -- sh -ec '{script}'")]
    assert lines.count("won") == 1
    assert len(lines) == 1 + 3 * 2 * 3


def test_a_wait_ends_with_the_key_its_time_or_the_job(inside):
    waiters = [inside.start(f"exec vclust key wait {key}") for key in ("soon", "never")]
    late = json.loads(inside.sh("VCLUST_JSON_ERRORS=1 vclust key wait --timeout 1 soon", 124).err)
    assert late["cause"] == "deadline"
    assert "did not appear" in late["message"]
    inside.sh("vclust key put soon here")
    assert waiters[0].communicate(timeout=30)[0] == b"here"
    inside.sh("vclust cancel")
    assert b"has ended: it was cancelled" in waiters[1].communicate(timeout=30)[1]
    assert waiters[1].returncode == 2


def test_a_wait_with_a_timeout_does_not_sit_out_an_outage_of_etcd(inside):
    inside.sh("vclust key put there already")
    (etcd,) = processes("--data-dir=data")
    etcd.suspend()
    try:
        assert "did not say in time" in inside.sh("vclust key wait --timeout 0.1 there", 125).err
    finally:
        etcd.resume()
    assert inside.sh("vclust key wait --timeout 0.1 there").out == "already"
