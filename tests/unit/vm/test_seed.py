from email import message_from_bytes

import pytest

from vclust.vm.boot.seed import merged_user_data

_MESSAGE = (
    b'Content-Type: multipart/mixed; boundary="%s"\nMIME-Version: 1.0\n\n--b\n'
    b"Content-Type: text/x-shellscript\n\n#!/bin/sh\nprintf 'a\rb \xe9'\r\n--b--\n"
)


@pytest.mark.parametrize("boundary", [b"b", b"wrong"])
def test_a_users_own_mime_message_is_the_last_part_byte_for_byte(boundary):
    merged = merged_user_data(_MESSAGE % boundary)
    assert _MESSAGE % boundary in merged
    kinds = [part.get_content_type() for part in message_from_bytes(merged).get_payload()]
    assert kinds == ["text/cloud-boothook", "text/cloud-config", "multipart/mixed"]
