"""References to images. What is accepted becomes an argument of skopeo's, and an image's name."""

import re
from ipaddress import ip_address

from vclust.client.images.names import local_name
from vclust.images.containers.references import parse_reference
from vclust.model.definition import NAME
from vclust.model.errors import UsageError

from . import mutations


def run(data):
    text = data.decode(errors="surrogateescape")
    try:
        found = parse_reference(text)
    except UsageError as error:
        assert str(error).isprintable()
        return False
    assert re.fullmatch(r"docker://[\w.:\[\]-]+(/\w[\w.-]*)+[:@][\w.:-]+", str(found), re.ASCII)
    assert parse_reference(str(found)) == found._replace(tag="" if found.digest else found.tag)
    assert re.fullmatch(NAME, local_name(text))
    if found.is_on_loopback:  # and so is trusted without TLS
        host = re.fullmatch(r"\[(.*)\](?::\d+)?|([^:]*)(?::\d+)?", found.registry)
        assert host[2] == "localhost" or ip_address(host[1] or host[2]).is_loopback
    return True


def seeds():
    digest = b"@sha256:" + b"0f" * 32
    short = [b"python:3.12", b"docker://index.docker.io/a__b/c--d.e", b"localhost/a:_B-1"]
    long = [b"Example.test/" + b"a/" * 127 + b"a", b"a" * 247 + b":" + b"1" * 128 + digest]
    return [*short, *long, b"[::1]:5000/a" + digest, b"127.0.0.1:1/a/b:1" + digest]


def mutate(data, dice):
    return mutations.text(data, dice, seeds())
