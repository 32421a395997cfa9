"""A VM's lent PCI devices, and the offloads of its cards."""

import re
import subprocess
from itertools import chain

import pytest
from msgspec.structs import replace

from tests.support.specs import tiny_spec
from vclust.network import offloads
from vclust.vm.devices import Card, HostDevice
from vclust.vm.layout import laid_out, with_host_devices
from vclust.vm.qemu.binary import Qemu

QEMU = Qemu("qemu-system-x86_64", "7.2.0", "q35", "tcg", True, True)
SPEC = replace(tiny_spec("kernel", "initramfs"), warm=True)


@pytest.mark.parametrize("machine", ["q35", "pc"])
def test_qemu_finds_a_place_for_each_device_of_each_group(machine):
    qemu = replace(QEMU, machine=machine)
    groups = [[f"0000:01:{n:02x}.0" for n in range(9)], ["0000:02:00.0"]]
    spec = laid_out(with_host_devices(SPEC, qemu, groups), qemu, 1)
    words = [*chain(*chain(*(it.arguments("") for it in spec.all(HostDevice))))]
    assert re.findall(r"host=([^,]+)", " ".join(words)) == [*chain(*groups)]
    assert not spec.warm
    emulated = (re.sub(r"vfio-pci,host=[^,]+", "pci-testdev", word) for word in words)
    argv = [qemu.path, "-M", machine, "-nodefaults", "-display", "none", "-S", "-monitor", "stdio"]
    tree = subprocess.check_output([*argv, *emulated], input="info qtree\nquit\n", text=True)
    assert tree.count("dev: pci-testdev") == 10
    assert tree.count("dev: pcie-root-port") == (3 if machine == "q35" else 0)


def card_after(monkeypatch, card, has_vhost, on_taps, is_saved):
    monkeypatch.setattr(offloads, "has_vhost", lambda: has_vhost)
    spec = replace(SPEC, devices=(card,))
    return offloads.with_offloads(spec, QEMU, on_taps, is_saved).devices[0]


def test_each_set_of_features_has_its_own_arguments_and_so_its_own_warm_image(monkeypatch):
    hosts = (False, ()), (False, (0,)), (True, (0,))
    cards = [card_after(monkeypatch, Card("virtio-net"), *host, False) for host in hosts]
    assert len({tuple(card.arguments("")) for card in cards}) == 3
    assert card_after(monkeypatch, Card("e1000"), True, (0,), False) == Card("e1000")


def test_a_saved_card_keeps_its_offloads_and_never_gains_vhost(monkeypatch):
    plain = Card("virtio-net")
    offloading = replace(plain, has_offloads=True)
    fastest = replace(offloading, uses_vhost=True)
    for card in (plain, offloading, fastest):
        assert card_after(monkeypatch, card, True, (0,), True) == card
    assert card_after(monkeypatch, fastest, False, (0,), True) == offloading
    assert card_after(monkeypatch, fastest, True, (), True) == offloading
