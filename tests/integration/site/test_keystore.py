"""The keystore's operations, against three members with TLS and authentication."""

import pytest


def test_basic_operations_and_empty_values(lab):
    lab.inside("operations")


def test_concurrent_updates_lose_nothing(lab):
    assert lab.inside("concurrent_updates") == 80


def test_a_watch_gives_every_change_after_its_revision(lab):
    assert lab.inside("watch_from_a_revision") == [["d/k", "1"], ["d/k", ""], ["d/k", None]]


@pytest.mark.parametrize("later_writes", [0, 2])
def test_a_waiter_sees_a_deletion_that_was_compacted(lab, later_writes):
    assert lab.inside("deletion_under_compaction", later_writes) == {}


def test_expired_and_invalidated_tokens_are_renewed_for_watches_and_writes(lab):
    assert lab.inside("watch_with_an_old_token") == ["1", "2"]


@pytest.mark.parametrize("signal", ["SIGKILL", pytest.param("SIGSTOP", marks=pytest.mark.slow)])
def test_writes_and_watches_fail_over_from_any_member(lab, signal):
    lab.inside("failover", signal)


@pytest.mark.parametrize("operation", ["put", "create", "update"])
def test_a_write_whose_answer_was_lost_is_applied_once_and_reports_success(lab, operation):
    assert lab.inside("lost_answer", operation) == ["+", 1]


def test_a_copy_of_a_write_that_arrives_late_is_not_applied(lab):
    assert lab.inside("late_request") == [False, None]


def test_a_user_reads_and_writes_only_their_own_scopes(lab):
    allowed = {scope: rights for scope, rights in lab.inside("permissions").items() if rights}
    assert allowed == {
        "global": "r",
        "public alice": "r",
        "public bob2": "r",
        "public bob": "rw",
        "private bob": "rw",
    }


@pytest.mark.parametrize(
    "changes",
    [
        {"ca_cert": "/run/tls/stranger.pem"},
        {"endpoints": ["localhost:2001"]},  # the certificate names only its address
        {"client_cert": None, "client_key": None},
    ],
)
def test_a_certificate_that_is_wrong_or_missing_is_a_denial(lab, changes):
    assert lab.inside("bad_tls", changes).startswith("Denied: no TLS connection")


def test_the_helper_compacts_history_once_it_is_an_hour_old(lab):
    assert lab.inside("compaction") == [True, False]
