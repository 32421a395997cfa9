import gzip
import lzma
import os
import struct
import time
from itertools import pairwise

import pytest
from msgspec.structs import replace

from tests.support.specs import disk_spec, tiny_spec
from vclust.config.settings import Settings
from vclust.images.cache import Cache, Contents
from vclust.images.tiny import bzimage, kernel
from vclust.model.errors import UsageError, VclustError
from vclust.model.report import Reporter
from vclust.model.request import Mount
from vclust.vm import warm
from vclust.vm.boot.cloud_init import UserData
from vclust.vm.devices import Drive, NatCard, Video
from vclust.vm.layout import laid_out
from vclust.vm.qemu import binary
from vclust.vm.qemu.binary import Qemu
from vclust.vm.qemu.command_line import command_line
from vclust.vm.spec import QemuChoices, Size

PVH_KERNEL = b"\x7fELF" + struct.pack("<III", 4, 8, 18) + b"Xen\0" + b"Linux version 6.1-x (a)"


@pytest.fixture
def settings(tmp_path):
    names = ("local", "state", "cache", "jobs", "images", "volumes", "programs")
    return Settings(*(tmp_path / name for name in names))


@pytest.fixture
def qemu(tmp_path):
    (tmp_path / "qemu").write_text("qemu")
    return Qemu(str(tmp_path / "qemu"), "7.2", "q35", "tcg", True, True)


@pytest.fixture
def tiny(tmp_path):
    for name in ("kernel", "initramfs"):
        (tmp_path / name).write_text(name)
    return tiny_spec(str(tmp_path / "kernel"), str(tmp_path / "initramfs"))


def arguments(qemu, spec):
    spec = laid_out(spec, qemu, 1)
    return command_line(qemu, spec, "n", [""] * len(spec.devices))


def mounts(count):
    return tuple(Mount(f"/{n}", f"/{n}", n % 2 == 0) for n in range(count))


@pytest.mark.parametrize(("version", "is_serial"), [("6.2", True), ("8.0.5", True), ("8.1", False)])
def test_an_old_qemu_emulates_several_cpus_in_one_thread(qemu, tiny, version, is_serial):
    def has_one_thread(spec, accelerator="tcg"):
        argv = arguments(replace(qemu, version=version, accelerator=accelerator), spec)
        return "thread=single" in argv[argv.index("-accel") + 1]

    pair = replace(tiny, size=Size(2, 256))
    own = replace(tiny, qemu=QemuChoices(custom_args=("-smp", "2")))
    assert has_one_thread(pair) == has_one_thread(own) == is_serial
    assert not has_one_thread(tiny) and not has_one_thread(pair, "kvm")


def test_the_warm_key_covers_all_that_could_make_a_warm_image_wrong(qemu, tiny, monkeypatch):
    def key(spec=tiny, qemu=qemu, networks=1):
        return warm.warm_key(qemu, laid_out(spec, qemu, networks))

    layer, other = (f"/{digit * 64}.qcow2" for digit in "ab")
    assert key(tiny_spec(*tiny.boot.files, mounts(4))) == key()
    keys = [
        key(),
        key(replace(tiny, size=Size(2, 256))),
        key(replace(tiny, size=Size(1, 512))),
        key(networks=2),
        key(tiny_spec(*tiny.boot.files, mounts(5))),
        key(disk_spec(layer)),
        key(disk_spec(other)),
        key(disk_spec(layer).with_each(NatCard, lambda card: replace(card, kind="user"))),
        key(disk_spec(layer, user_data=UserData("#!"))),
        key(replace(tiny, qemu=QemuChoices(custom_args=("-x",)))),
    ]
    for change in (
        {"version": "8"},
        {"machine": "pc"},
        {"accelerator": "kvm"},
        {"can_share": False},
    ):
        keys.append(key(qemu=replace(qemu, **change)))
    for path in (qemu.path, *tiny.boot.files):  # the agent is part of the initramfs
        with open(path, "a") as file:
            file.write("changed")
        keys.append(key())
    monkeypatch.setattr(warm, "cpu_description", lambda: {"model name": "another"})
    keys.append(key())
    assert len(set(keys)) == len(keys) == 18


def test_a_warm_image_from_before_a_reboot_of_the_host_is_not_used(tmp_path, monkeypatch):
    entry = warm.Entry(tmp_path / "key")
    os.close(entry.begin(1 << 20))
    entry.publish(b"state")
    warm_image = entry.open()
    os.close(warm_image.memory)
    assert warm_image.state == b"state"
    monkeypatch.setattr(warm, "boot_id", lambda: "another")
    assert entry.open() is None
    entry.close()


def test_a_warm_image_is_not_used_once_its_disk_has_changed_or_gone(tmp_path):
    entry = warm.Entry(tmp_path / "key")
    os.close(entry.begin(1 << 20))
    entry.disk.write_text("written while it booted")
    entry.publish(b"state")
    entry.open().close()
    entry.disk.write_text("other")
    assert entry.open() is None
    entry.disk.unlink()
    assert entry.open() is None
    entry.close()


def test_kvm_gets_the_hosts_cpu_and_keeps_the_guests_mitigations(qemu, tiny):
    line = " ".join(arguments(replace(qemu, accelerator="kvm"), tiny))
    assert "-accel kvm -cpu host" in line
    assert "mitigations" not in line


def test_the_devices_are_those_that_checkpoints_have_been_saved_from(qemu):
    drive = Drive("virtio", "writeback", 0, "/d", "no", "raw")
    argv = arguments(qemu, laid_out(disk_spec("/a", drives=[drive]), qemu, 0, is_new=False))
    devices = [value.partition(",")[0] for key, value in pairwise(argv) if key == "-device"]
    assert [name.removeprefix("virtio-").removesuffix("-pci") for name in devices] == [
        *("serial", "virtserialport", "net", "net", "blk", "blk", "blk", "blk", "rng"),
        *["9p"] * 4,
    ]


def with_video(spec, *custom_args):
    return replace(
        spec, devices=(*spec.devices, Video()), qemu=QemuChoices(custom_args=custom_args)
    )


def video_slots(qemu, spec):
    return [it.slot for it in laid_out(spec, qemu, 1).all(Video)]


@pytest.mark.parametrize("machine", ["q35", "pc"])
def test_a_video_card_moves_no_device_and_is_left_out_of_a_full_bus(qemu, machine):
    qemu, counts = replace(qemu, machine=machine), set()
    for count in range(24):
        drives = [Drive("virtio", "writeback", n, "/d", "no", "raw") for n in range(count)]
        plain = disk_spec("/a", drives=drives)
        before, after = (laid_out(it, qemu, 1).devices for it in (plain, with_video(plain)))
        assert after[: len(before)] == before
        assert len({it.slot for it in after}) == len(after)
        counts.add(len(after) - len(before))
    assert counts == {0, 1}


@pytest.mark.parametrize(
    ("custom_args", "slots"),
    [
        ([], [0x1E]),
        (["-device", "pci-testdev,addr=0x1e", "-device", "edu,addr=1D.0"], [0x1C]),
        (["-device", '{"driver": "edu", "addr": "1e"}'], [0x1D]),
        (["-vga", "none"], []),
        (["-device", "virtio-vga"], []),
        (["-device", "VGA,vgamem_mb=64"], []),
    ],
)
def test_a_video_card_gives_way_to_custom_args(qemu, custom_args, slots):
    assert video_slots(qemu, with_video(disk_spec("/a"), *custom_args)) == slots
    assert video_slots(replace(qemu, has_video=False), with_video(disk_spec("/a"))) == []


def test_kvm_needs_the_cpu_flag_as_well_as_the_device(monkeypatch):
    monkeypatch.setattr(binary, "cpu_description", lambda: {"flags": "fpu svm_lock"})
    assert "no hardware virtualisation" in binary.kvm_obstacle()


def packed(payload, size):
    header = bytearray(1024)
    header[0x1F1], header[0x202:0x206], header[0x300:0x306] = 1, b"HdrS", b"6.1-x "
    struct.pack_into("<H", header, 0x20E, 0x100)
    struct.pack_into("<II", header, 0x248, 0, len(payload + size))
    return bytes(header) + payload + size


def test_a_kernel_is_uncompressed_only_if_qemu_can_boot_the_result():
    size = len(PVH_KERNEL).to_bytes(4, "little")
    for image in (packed(lzma.compress(PVH_KERNEL), size), packed(gzip.compress(PVH_KERNEL), b"")):
        assert bzimage.release(image) == "6.1-x"
        assert bzimage.fastest_form(image) == PVH_KERNEL
    for payload in (lzma.compress(PVH_KERNEL.replace(b"Xen", b"GNU")), b"\xfd7zXZ damaged", b"lz4"):
        assert bzimage.fastest_form(packed(payload, size)) == packed(payload, size)


def test_the_machines_own_kernel_is_used_with_its_modules_in_order(settings, tmp_path, monkeypatch):
    release = tmp_path / "modules/6.1-x"
    (release / "kernel").mkdir(parents=True)
    (release / "vmlinuz").write_bytes(PVH_KERNEL)
    (release / "kernel/virtio_pci.ko.xz").write_bytes(lzma.compress(b"\0depends=ring-a,built_in\0"))
    (release / "kernel/ring-a.ko").write_bytes(b"\0depends=\0")
    (release / "kernel/unwanted.ko").write_bytes(b"\0depends=\0")
    monkeypatch.setattr(kernel, "_MODULES", tmp_path / "modules")
    found = kernel.obtain_kernel(settings, None, "busybox", Reporter())
    assert found.path.read_bytes() == PVH_KERNEL
    assert [module.name for module in found.drivers] == ["ring_a.ko", "virtio_pci.ko"]


def test_a_kernel_that_is_cut_short_is_refused(settings, tmp_path):
    (tmp_path / "short").write_bytes(packed(bytes(100), b"")[:-1])
    with pytest.raises(UsageError, match="cut short"):
        kernel.obtain_kernel(settings, str(tmp_path / "short"), "busybox", Reporter())


def test_with_no_kernel_and_no_apt_the_user_is_told_what_to_do(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(kernel, "_MODULES", tmp_path / "none")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match="Give one with --kernel"):
        kernel.obtain_kernel(settings, None, "busybox", Reporter())
    assert list((settings.cache_dir / "kernels").iterdir()) == []


def test_trimming_images_keeps_the_latest_and_any_just_used(settings):
    cache = Cache(settings, "images")
    paths = {
        hours: cache.obtain(f"{hours}h", lambda _: Contents(), Reporter())[0]
        for hours in (0, 2, 3, 4)
    }
    for hours, path in paths.items():
        os.utime(path, (time.time() - 3600 * hours,) * 2)
    assert [path.name for path, _ in cache.trim(3)] == ["4h"]
    cache.trim(0)
    assert [path.name for path in cache._root.glob("[!.]*")] == ["0h"]


def test_zstd_is_read_without_its_program_and_damage_is_refused(monkeypatch):
    monkeypatch.setenv("PATH", "")
    # As in a kernel, the frame does not state its size. Each block repeats one byte 128 Ki times.
    frame = bytes.fromhex("28b52ffd0088" + "02001078" * 19 + "03001079")
    assert bzimage.decompress(frame + b"more") == b"x" * (19 << 17) + b"y" * (1 << 17)
    for damaged in (frame[:-1], frame[:-4], frame[:6] + b"\xff" * 8):
        with pytest.raises(VclustError, match="damaged compressed data"):
            bzimage.decompress(damaged)
