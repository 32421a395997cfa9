"""Specs of VMs, for tests that boot none."""

from vclust.model.request import Mount
from vclust.vm.boot.cloud_init import CloudInitBoot
from vclust.vm.boot.initramfs import InitramfsBoot
from vclust.vm.devices import AgentPort, Card, NatCard, RootDisk, Share
from vclust.vm.layout import disk_devices
from vclust.vm.spec import Size, VmSpec

_COMMON = AgentPort(), Card("virtio-net")


def tiny_spec(kernel, initramfs, mounts: tuple[Mount, ...] = ()):
    devices = (*_COMMON, *(Share(mount, "9p") for mount in mounts))
    return VmSpec("tiny", InitramfsBoot(kernel, initramfs), devices, Size(1, 256))


def disk_spec(*layers, drives=(), **boot_fields):
    boot = CloudInitBoot(layers, **boot_fields)
    nat, root = NatCard("virtio-net", kind="closed"), RootDisk("virtio", "unsafe")
    return VmSpec("t", boot, (*_COMMON, *disk_devices(boot, nat, root, drives)), Size(1, 256))
