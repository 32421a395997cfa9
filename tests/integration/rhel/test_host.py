"""A host of the RHEL family, whose QEMU has no 9p, and fewer devices and machines."""

import shutil

import pytest

from tests.support.containers import small_system, write_image
from tests.support.guests import offline, templates
from tests.support.user import eventually, processes

OVMF = "/usr/share/OVMF"


def await_boot_sector(user):
    eventually(lambda: "up" in user.sh("vclust logs -w vm0").out.split("Booting")[-1], 90)


def test_the_wrapper_hides_and_refuses_what_rhel_lacks(user, qemu):
    listed = user.sh(f"{qemu} -device help; {qemu} -machine help").out
    assert ("virtio-blk-pci" in listed, "q35" in listed) == (True, True)
    for option, lacking in (
        ("-device", "virtio-9p-pci"),
        ("-device", "isa-vga"),
        ("-machine", "microvm"),
        ("-machine", "pc-q35-6.0"),
        ("-fsdev", "local"),
    ):
        assert lacking not in listed
        assert f"qemu-kvm: {option} {lacking}: " in user.sh(f"{qemu} {option} {lacking}", 1).err


def test_what_it_lacks_is_refused_by_name(bare, qemu):
    templates(
        bare,
        """
        old: {inherits: quick, machine-type: pc-q35-6.0}
        nine: {image: bare, mount-points: {d: {path: /tmp, guest-path: /d, type: virtio-9p}}}
        """,
    )
    error = bare.sh("vclust alloc old -- true", 2).err
    assert f"old needs the machine type 'pc-q35-6.0', which {qemu} lacks" in error
    assert f"nine needs 9p, which {qemu} lacks" in bare.sh("vclust alloc nine -- true", 2).err


@pytest.mark.slow
def test_tiny_starts_warm_and_cold_has_its_network_and_comes_back_from_a_checkpoint(imaged):
    ping = "vclust run -w vm0 -- ping -c1 vm1"
    imaged.write("job", f"set -e; {ping}; vclust run -- touch /kept; vclust ckpt ck")
    assert "cold" not in offline(imaged).sh("vclust alloc tiny:2 -- sh job", timeout=250).err
    assert list(imaged.local.glob("warm/*/state"))
    imaged.sh(f"vclust alloc -r ck -- sh -ec '{ping}; vclust run -- ls /kept'")
    imaged.sh(f"vclust alloc --cold tiny:2 -- {ping}")


def test_a_container_mounts_through_virtiofs(imaged):
    write_image(imaged.home / "app", small_system())
    imaged.write("d/file", "kept\n")
    run = "vclust run --image ./app --mount d:/d -- cat /d/file /proc/mounts"
    found = offline(imaged).sh(run).out
    assert (found[:5], " /d virtiofs " in found) == ("kept\n", True)


@pytest.mark.slow
def test_a_mount_without_virtiofs_either_names_the_cause_and_so_does_doctor(imaged):
    assert "virtiofs" in imaged.sh("vclust doctor", None).out
    imaged.env["VCLUST_VIRTIOFSD"] = "/none"
    cause = "and this host has no /none"
    assert f"need virtiofs, {cause}" in imaged.sh("vclust alloc --mount .:/x tiny -- true", 125).err
    assert cause in imaged.sh("vclust doctor", None).out


@pytest.mark.slow
def test_a_checkpoint_with_another_qemus_9p_devices_is_refused(vms, qemu):
    save = "vclust alloc --mount .:/x tiny -- vclust ckpt ck"
    offline(vms).sh(f"env -u VCLUST_QEMU VCLUST_VIRTIOFSD=/none {save}")
    assert f"tiny needs 9p, which {qemu} lacks" in vms.sh("vclust alloc -r ck -- true", None).err


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        "machine-type: pc-q35-rhel9.2.0",
        "machine-type: pc, disk-model: ide, nic-model: e1000",
        "disk-model: virtio-scsi, persistent-drives: ['~/drive']",
    ],
)
def test_a_guest_with_a_disk_boots_is_saved_and_comes_back(bare, keys):
    templates(bare, f"t: {{inherits: quick, {keys}}}")
    bare.sh("truncate -s 1M drive; vclust alloc -d t")
    await_boot_sector(bare)
    assert bare.sh("vclust save -d mine").out == "mine@1\n"
    bare.sh("vclust ckpt ck && vclust alloc -r ck -- vclust ckpt again")


def test_rhel_8s_firmware_without_smm_is_found_and_the_other_is_refused(bare):
    for ours, theirs in (
        ("CODE_4M", "CODE.cc"),
        ("CODE_4M.secboot", "CODE.secboot"),
        ("VARS_4M", "VARS"),
    ):
        place = bare.write(f"usr/share/edk2/ovmf/OVMF_{theirs}.fd", "")
        shutil.copyfile(f"{OVMF}/OVMF_{ours}.fd", place)
    templates(
        bare,
        f"""
        found: {{inherits: quick, firmware: uefi}}
        named: {{inherits: quick, firmware: {place.parent}/OVMF_CODE.cc.fd}}
        secure: {{inherits: quick, firmware: {place.parent}/OVMF_CODE.secboot.fd}}
        """,
    )
    assert "OVMF_CODE.secboot.fd needs SMM" in bare.sh("vclust alloc secure -- true", 2).err
    bare.detach("found,named")
    assert len(processes("-name", "edk2/ovmf/OVMF_CODE.cc.fd")) == 2
    bare.sh("vclust cancel")
