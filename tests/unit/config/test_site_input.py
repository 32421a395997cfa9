"""What root and other users read from people: batch.yaml, requests and status keys."""

import json
import re

import jsonschema
import pytest
import yaml
from hypothesis import given, strategies as st

from vclust.config.batch import BatchSettings, parse_batch
from vclust.config.document import load_schema
from vclust.jobs.record import Job
from vclust.keystore import values
from vclust.keystore.job_values import identity_of, job_from, status_of
from vclust.model.errors import UsageError
from vclust.model.states import State
from vclust.privileged.requests import VERBS, parse_request
from vclust.system.package import shipped


def problems(text):
    with pytest.raises(UsageError) as caught:
        parse_batch("f", text.encode())
    return str(caught.value).splitlines()


@pytest.mark.parametrize("uncomment", [False, True])
def test_the_sample_is_valid_and_names_every_setting(uncomment):
    text = shipped("etc/batch.yaml").read_text()
    text = re.sub(r"(?m)^  #(?=[a-z])", "  ", text) if uncomment else text
    schema, document = load_schema("batch"), yaml.safe_load(text)
    jsonschema.validate(document, schema)
    site = BatchSettings.from_values(
        parse_batch("f", text.replace("\n", "\r\n").encode("utf-8-sig"))
    )
    assert (site.endpoints[2], site.tls, site.auth_type) == (
        "etcd3.example.org:2379",
        True,
        "password",
    )
    assert (
        document["settings"].keys() == schema["properties"]["settings"]["properties"].keys()
    ) == uncomment


def test_every_problem_has_its_line_and_field():
    text = """type: local
etcd-protocol: https
settings:
  etcd-servers:
    - good:1
    - https://bad
  etcd-client-prot: 1
  etcd-client-port: 70000
  etcd-auth-type: munge
  etcd-ca-cert: /ca.pem
"""
    assert problems(text) == [
        "f:2: etcd-protocol: there is no such setting. Indent it under `settings`.",
        "f:3: settings.munge-brokers: it is missing, and munge authentication needs it.",
        "f:3: settings.setup-helper: it is missing, and munge authentication needs it.",
        "f:3: settings.etcd-protocol: it must be https for etcd-ca-cert to be used.",
        "f:6: settings.etcd-servers: 'https://bad' is not an address. "
        "Write HOST, HOST:PORT or [IPv6]:PORT.",
        "f:7: settings.etcd-client-prot: there is no such setting. "
        "Did you mean 'etcd-client-port'?",
        "f:8: settings.etcd-client-port: '70000' is not a port from 1 to 65535.",
    ]


words = [
    "type: local\n",
    "settings:\n",
    "  ",
    "etcd-servers: ",
    "etcd-client-port: ",
    "munge-brokers: ",
    *"\n[]a:1,~",
]


@given(st.lists(st.sampled_from(words)).map("".join))
def test_any_batch_file_gives_settings_or_an_error_that_names_it(text):
    try:
        values = parse_batch("f", text.encode())
    except UsageError as error:
        assert str(error).startswith("f:")
    else:
        assert all(
            re.search(r":\d+$", name) for name in BatchSettings.from_values(values).endpoints
        )


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.sampled_from(State),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3)
    ),
    max_leaves=5,
)
UUID = "0" * 8 + "-0000" * 3 + "-" + "0" * 12


@given(
    st.sampled_from(VERBS), anything | st.sampled_from([UUID, UUID + "\n", f"../{UUID}"]), anything
)
def test_only_a_plain_uuid_and_number_get_through_to_the_helper(verb, cluster, job):
    try:
        parse_request(verb, json.dumps({"cluster": cluster, "job": job}).encode())
    except UsageError:
        return
    assert cluster == UUID
    assert re.fullmatch("[0-9]+", job)


JOB = Job("1", None, "u", "h", "host", 1, UUID, "", 1.0)


names = st.sampled_from([*values.Status.__struct_fields__, "user", "id"])


@given(st.dictionaries(names, anything | st.just(10**400), max_size=3))
def test_a_status_can_change_only_the_status_and_only_to_sane_values(fields):
    status = values.status_from(json.dumps({"format": 1} | fields).encode())
    job = job_from(identity_of(JOB), status)
    assert identity_of(job) == identity_of(JOB)
    json.dumps(values.fields_of(status_of(job)), allow_nan=False)
    assert job.exit_status in (None, *range(256))
    assert job.vm_state(0)
