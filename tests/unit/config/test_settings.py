import json
import re

import jsonschema
import msgspec
import pytest
import yaml
from hypothesis import given, strategies as st

from vclust.config import settings as module
from vclust.config.document import parse_document
from vclust.config.files import Text
from vclust.config.settings import convert, load_settings
from vclust.model.errors import UsageError
from vclust.system.package import shipped


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "SITE_DIR", tmp_path / "site")
    for name in ("QEMU", "ETCD", "BUSYBOX", "LOCAL_DIR"):
        monkeypatch.delenv(f"VCLUST_{name}", raising=False)
    for name in ("CONFIG", "CACHE"):
        monkeypatch.setenv(f"XDG_{name}_HOME", str(tmp_path / name))

    def load(text, site=b""):
        for directory, content in (("CONFIG/vclust", text), ("site", site)):
            (tmp_path / directory).mkdir(parents=True, exist_ok=True)
            (tmp_path / directory / "config.yaml").write_bytes(content)
        return load_settings()

    return load


def test_the_sample_names_every_setting_passes_the_schema_and_shows_the_defaults(load):
    text = re.sub(rb"(?m)^#(?=[a-z])", b"", shipped("etc/config.yaml").read_bytes())
    schema = json.loads(shipped("schemas/config.schema.json").read_bytes())
    jsonschema.validate(yaml.safe_load(text), schema)
    assert yaml.safe_load(text).keys() == schema["properties"].keys()
    unset = dict.fromkeys(
        ("qemu", "etcd", "busybox", "virtiofsd", "kernel", "port_range", "interface")
    )
    assert msgspec.structs.replace(load(text), **unset) == load(b"")


def test_the_environment_beats_the_user_who_beats_the_site(load, monkeypatch):
    monkeypatch.setenv("VCLUST_QEMU", "/env")
    found = load(b"qemu: /user\netcd: /user", b"qemu: /site\netcd: /site\nbusybox: /site")
    assert (found.qemu, found.etcd, found.busybox) == ("/env", "/user", "/site")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_works_also_from_the_cache(load, encoding):
    for _ in range(2):
        found = load("\r\n---\r\nboot-timeout: 1:30 \r\n\r\nqemu: /é\r\netcd:\r\n".encode(encoding))
        assert (found.boot_timeout, found.qemu, found.etcd) == (90, "/é", None)


def test_every_problem_is_reported_with_its_line(load):
    text = b"qemo: /x\naccelerator: kmv\n\ngrace-period: soon\nkernel: here\netcd: [a]\netcd: /b\n"
    with pytest.raises(UsageError) as caught:
        load(text)
    assert [line.partition("config.yaml:")[2] for line in str(caught.value).splitlines()] == [
        "1: qemo: there is no such setting. Did you mean 'qemu'?",
        "2: accelerator: 'kmv' is unknown. Did you mean 'kvm'?",
        "4: grace-period: 'soon' is not a time above zero. Write 30, 1.5, 10m or 1:30:00.",
        "5: kernel: 'here' is not an absolute path.",
        "6: etcd: it takes one value, not a list or a mapping.",
        "7: etcd: it is set twice. Keep one.",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"a: b\n c: d\n", ":2: this is not valid YAML"),
        (b"qemu: /\xe9\n", "Save it as UTF-8"),
        (b"- qemu\n", "one `setting: value` a line"),
        (b"[" * 2000, "nested too deeply"),
        (b"#" * 300_000, "limit of 256 KiB"),
    ],
    ids=range(5),
)
def test_a_file_that_is_no_configuration_is_refused(load, text, message):
    with pytest.raises(UsageError, match=message):
        load(text)


words = [
    "qemu",
    "kernel",
    "grace-period",
    ": ",
    "\n",
    " ",
    "~",
    "&a ",
    "*a",
    "!!int ",
    '"\\0"',
    *"/1[]{}?-",
]


def checked(key, text):
    convert(key, text)
    return text


@given(st.lists(st.sampled_from(words)).map("".join).map(str.encode) | st.binary())
def test_any_file_gives_usable_values_or_an_error_that_names_it(text):
    try:
        values = parse_document("the-file", text, "config", dict[str, Text], checked)
    except UsageError as error:
        assert str(error).startswith("the-file:")
    else:
        assert all(convert(key, value) for key, value in values.items())
