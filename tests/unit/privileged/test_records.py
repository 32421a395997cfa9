"""What root takes from etcd, and the releases of etcd that it trusts."""

import hmac
import json

import pytest
from hypothesis import given, strategies as st

from vclust.admin.etcd_releases import describe_fault, has_advisories, is_open_when_full
from vclust.keystore.operations import Entry
from vclust.keystore.steps import Member, Step
from vclust.keystore.values import claim_from
from vclust.model.errors import VclustError

MEMBER = Member(1, [("10.0.0.2", 1450), ("fd00::2", 1430)])


def step(secret=b"secret"):
    return Step(
        None, "1.0", "a", lambda *parts: hmac.digest(secret, repr(parts).encode(), "sha256").hex()
    )


def stored(member, key="k"):
    return step()._put_sealed(key, member)["request_put"]["value"]


def unsealed(value, reader=None):
    try:
        return (reader or step())._unseal(Entry("k", value, 1, 1), Member)
    except VclustError:
        return None


def test_a_seal_holds_for_one_key_and_one_site():
    assert unsealed(stored(MEMBER)) == MEMBER
    assert unsealed(stored(MEMBER, "another")) is None
    assert unsealed(stored(MEMBER), step(b"another")) is None


@given(
    st.sampled_from(["index", "links", "seal", "format"]),
    st.none() | st.integers() | st.text() | st.just([["10.0.0.3", 1450], ["fd00::2", 1430]]),
)
def test_no_change_to_a_sealed_record_gets_through(field, value):
    assert unsealed(json.dumps(json.loads(stored(MEMBER)) | {field: value}).encode()) in (
        None,
        MEMBER,
    )


@pytest.mark.parametrize("address", ["10.0.0.2\n", "10.0.0.2 via x", "fe80::1%a\nb", "", "::1 }"])
def test_even_a_sealed_address_is_only_an_address(address):
    assert unsealed(stored(Member(0, [(address, 1450)]))) is None


def test_a_claim_that_names_no_job_is_an_error_that_shows_its_key():
    with pytest.raises(VclustError, match="hosts/h/shared/x"):
        claim_from("/vclust/global/hosts/h/shared/x", b"")


def test_releases_of_etcd_are_told_apart_at_each_fix():
    bad = ["3.3.99", "3.4.23", "3.4.45", "3.5.4", "3.5.32", "3.6.13", "3.7.0", "3.7.0-rc.1", ""]
    good = ["3.5.33", "3.5.36", "3.5.100", "3.6.14", "3.7.1", "3.8.0", "3.10.0", "4.0.0"]
    assert list(filter(has_advisories, bad + good)) == bad
    assert list(filter(is_open_when_full, good)) == ["3.5.33"]
    assert [it for it in bad + good if describe_fault("etcd", it)] == [*bad, "3.5.33"]
