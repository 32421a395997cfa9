"""Configuration files as people write them, and as they bring them from pcocc."""

import textwrap

import pytest

from vclust.config import settings
from vclust.config.networks import load_networks
from vclust.config.site_networks import read_resources
from vclust.config.strict import parse_strictly
from vclust.model.errors import UsageError

FROM_PCOCC = """
outside:
  type: ethernet
  settings:
    dev-prefix: out
    mtu: 9000
    host-if-suffix: -ib
    reverse-nat: {vm-port: 22, min-host-port: 61000, max-host-port: 61100}
closed:
  type: pv
fabric:
  type: infiniband
  settings: {host-device: mlx5_1}
"""


@pytest.mark.parametrize(
    ("word", "is_on"),
    [
        *((word, True) for word in ("Yes", "YES", "y", "On", "True", "1")),
        *((word, False) for word in ("No", "NO", "n", "Off", "FALSE", "0")),
    ],
)
def test_a_switch_has_any_spelling_for_users_and_for_root(tmp_path, monkeypatch, word, is_on):
    monkeypatch.setattr(settings, "SITE_DIR", tmp_path)
    for name in ("CONFIG", "CACHE"):
        monkeypatch.setenv(f"XDG_{name}_HOME", str(tmp_path))
    (tmp_path / "config.yaml").write_text(f"nat: {word}\nwarm-cache-size: 3 GB\n")
    (tmp_path / "networks.yaml").write_text("a: {type: ethernet}")
    (tmp_path / "resources.yaml").write_text(f"set: {{networks: [a], default: {word}}}")
    found = settings.load_settings()
    assert (found.nat, found.warm_cache_size) == (is_on, 3072)
    assert len(load_networks("", tmp_path)) == is_on
    assert len(read_resources("", parse_strictly, tmp_path).networks) == is_on


def test_pcoccs_networks_are_named_as_such_and_their_equivalent_loads(tmp_path):
    (path := tmp_path / "networks.yaml").write_text(FROM_PCOCC)
    with pytest.raises(UsageError) as caught:
        load_networks(None, tmp_path)
    assert caught.value.message.startswith(f"{path} is pcocc's file")
    equivalent = textwrap.dedent(caught.value.hint.partition("\n")[2])
    assert "# fabric: in resources.yaml" in equivalent
    assert "HOST-ib" in equivalent
    path.write_text(equivalent)
    found = [(it.name, it.mtu) for it in load_networks(None, tmp_path)]
    assert found == [("outside", 8950), ("closed", None)]


@pytest.mark.parametrize("text", ["a: {type: ethernet, settings: {mut: 1}}", "[a]", "a: {type: ["])
def test_another_fault_is_not_put_down_to_pcocc(tmp_path, text):
    (tmp_path / "networks.yaml").write_text(text)
    with pytest.raises(UsageError, match=r"networks\.yaml:1: "):
        load_networks(None, tmp_path)
