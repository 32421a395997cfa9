"""The PCI devices of resources.yaml, as users and root read them."""

import pytest

from vclust.batch import pci_devices
from vclust.config.document import parse_document
from vclust.config.site_networks import Pool, read_resources
from vclust.config.strict import parse_strictly
from vclust.model.errors import UsageError
from vclust.model.request import Request


@pytest.fixture(params=[parse_document, parse_strictly])
def read(request, tmp_path):
    def read(devices):
        (tmp_path / "resources.yaml").write_text(f"set:\n  devices: {devices}\n")
        return read_resources("set", request.param, tmp_path).devices

    return read


def test_addresses_stay_text_and_get_their_domain(read):
    found = read("{gpu: {addresses: [0000:10:00.0, 3B:00.1], count: 2, companions: 10:00.1}}")
    assert found == {"gpu": Pool(("0000:10:00.0", "0000:3b:00.1"), 2, ("0000:10:00.1",))}
    assert read("") == {}


@pytest.mark.parametrize(
    ("devices", "said"),
    [
        ("{gpu: {addresses: ../../0000:10:00.0}}", "is not a PCI address"),
        ("{gpu: {addresses: 10:20.0}}", "is not a PCI address"),
        ("{gpu: {addresses: [10:00.0, 0000:10:00.0]}}", "all different"),
        ("{gpu: {addresses: 10:00.0, count: 2}}", "needs 2 or more"),
        ("{gpu: {addresses: 10:00.0, count: 0}}", "from 1 to 16"),
        ("{gpu: }", "needs 1 or more"),
        ("{'g-pu': {addresses: 10:00.0}}", "letters and digits"),
        ("{gpu: {addresses: 10:00.0, withheld: 10:00.0}}", "devices.gpu"),
        ("[10:00.0]", "set.devices"),
    ],
)
def test_a_faulty_list_is_refused(read, devices, said):
    with pytest.raises(UsageError, match=said):
        read(devices)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_request_finds_its_devices_however_the_list_is_saved(tmp_path, monkeypatch, encoding):
    def pools(name):
        return pci_devices.pools_for(Request("tiny", resource_set=name))

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(pci_devices, "RESOURCES_FILE", path := tmp_path / "resources.yaml")
    path.write_text("plain: {}\r\n", encoding)
    assert pools("set") == {}
    path.write_text("plain: {}\r\nset: {devices: {gpu: {addresses: 10:00.0}}}\r\n", encoding)
    assert pools("set") == pools("set") == {"gpu": Pool(("0000:10:00.0",))}
    assert pools("plain") == {}
    with pytest.raises(UsageError, match="no resource set"):
        pools("other")
