"""Private directories. No NFSv4 server that lets ACLs be inherited can be had, so one is faked."""

import os
import struct

import pytest
from hypothesis import given, strategies as st

from vclust.model.errors import UsageError
from vclust.system.directories import user_name
from vclust.system.privacy import admitted_by, make_private

ALLOW, DENY, GROUP, INHERITED = 0, 1, 0x40, 0x83
READ, ATTRIBUTES = 0x1, 0x12_0080
OWNER = (ALLOW, 0, 0x1F_01FF, "OWNER@")


def acl(*entries):
    data = struct.pack(">I", len(entries))
    for *numbers, who in entries:
        data += struct.pack(f">4I{len(who) + -len(who) % 4}s", *numbers, len(who), who.encode())
    return data


HARMLESS = [
    OWNER,
    (ALLOW, 0, ATTRIBUTES, "EVERYONE@"),
    (DENY, GROUP, READ, "staff@example.org"),
    (ALLOW, 0, READ, f"{user_name()}@example.org"),
    (ALLOW, 0, READ, str(os.getuid())),
]
OPEN = [
    (ALLOW, INHERITED, READ, "somebody@example.org"),
    (ALLOW, GROUP, READ, f"{user_name()}@example.org"),
    (ALLOW, GROUP, 0x20, "GROUP@"),
    (ALLOW, 0, 0x4_0000, "EVERYONE@"),  # who may write the ACL may give themselves the rest
]


@given(st.lists(st.sampled_from(HARMLESS + OPEN)))
def test_an_nfs4_acl_admits_exactly_the_others_who_get_more_than_attributes(entries):
    assert admitted_by(acl(*entries)) == [entry[3] for entry in entries if entry in OPEN]


@pytest.mark.parametrize("may_change", [True, False])
def test_an_inherited_nfs4_acl_is_replaced_or_refused(tmp_path, monkeypatch, may_change):
    held = [acl(OWNER, OPEN[0])]

    def setxattr(path, name, value):
        if not may_change:
            raise PermissionError
        held.append(value)

    monkeypatch.setattr(os, "getxattr", lambda path, name: held[-1])
    monkeypatch.setattr(os, "setxattr", setxattr)
    if may_change:
        make_private(tmp_path / "job", "")
        assert held[-1] == acl(OWNER)
    else:
        with pytest.raises(UsageError, match="an ACL that admits 'somebody@example"):
            make_private(tmp_path / "job", "")


def test_a_directory_that_is_there_already_is_closed(tmp_path):
    tmp_path.chmod(0o755)
    assert make_private(tmp_path, "").stat().st_mode & 0o777 == 0o700
