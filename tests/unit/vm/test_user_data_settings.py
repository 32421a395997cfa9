"""What vclust reads in user-data."""

import gzip
from email.mime.multipart import MIMEMultipart
from email.mime.text import MIMEText

import pytest
from hypothesis import given, strategies as st

from vclust.model.request import Mount
from vclust.vm.boot.user_data import normalised, parse_user_data

MOUNTS = [Mount("/h", "/g", tag="home")]


def multipart(data):
    message = MIMEMultipart()
    kind = "x-shellscript" if data.startswith(b"#!") else "cloud-config"
    message.attach(MIMEText(data.decode(), kind, "utf-8"))
    return message.as_bytes()


def read(text, pack=bytes):
    data = text if text.startswith("#!") else f"#cloud-config\n{text}"
    return parse_user_data(normalised(pack(data.encode()), "it"), MOUNTS)


@pytest.mark.parametrize("pack", [bytes, gzip.compress, multipart])
@pytest.mark.parametrize(
    ("text", "mounts"),
    [
        ("mounts: [[home, /home, 9p, 'trans=virtio', '0', '0']]", True),
        ("runcmd: ['mkdir /x && mount -t 9p -o trans=virtio home /x']", True),
        ("bootcmd: [[mount, -t, 9p, home, /x]]", True),
        ("write_files: [{path: /etc/fstab, content: 'home /x 9p defaults'}]", True),
        ("#!/bin/sh\nmount -t 9p \\\n  'home' /x", True),
        ("#!/bin/sh\nfor t in a home; do mount -t 9p $t /$t; done", True),
        ("ssh_authorized_keys: [ssh-rsa AA9pB me]\nruncmd: [ls /home/me]", False),
        ("runcmd: ['modprobe 9p; cd home', 'mount -t 9p other /home']", False),
        ("#!/bin/sh\n# mount -t 9p home /x", False),
    ],
)
def test_a_share_is_left_to_user_data_only_if_that_mounts_it(pack, text, mounts):
    assert read(text, pack).self_mounted == (("home",) if mounts else ())


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("hostname: head", ("head",)),
        ("hostname: head.example", ("head", "head.example")),
        ("{fqdn: a.example, hostname: b, prefer_fqdn_over_hostname: true}", ("a.example", "b")),
        ("{hostname: head, preserve_hostname: true}", ()),
        ('hostname: "a\\n1.2.3.4 b"', ()),
        ("runcmd: [hostname]", ()),
    ],
)
def test_the_names_are_those_that_cloud_init_would_give(text, names):
    assert read(text).host_names == names


@given(st.lists(st.sampled_from([*"[]{}:,-&*a \n?", "9p", "mounts", "runcmd", "hostname", ": "])))
def test_any_document_gives_names_that_are_one_word_each(pieces):
    found = parse_user_data("#cloud-config\n" + "".join(pieces), MOUNTS)
    assert all(name.split() == [name] for name in found.host_names)
