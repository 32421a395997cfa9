"""What users stored with release 0.1.0 opens whole."""

import json

import pytest

from tests.support import debian_image
from tests.support.guests import boot_sector_disk, templates
from tests.support.user import eventually, processes


def test_an_image_with_two_revisions(imaged, old):
    disk = imaged.write("disk.raw", boot_sector_disk(b"payload")).read_bytes()
    templates(imaged, "quick: {image: bare, cloud-init: no, memory: 128}")
    old("vclust image import disk.raw bare; vclust image resize bare +1M")
    shown = imaged.json("vclust image show --json bare")
    for facts in (shown, *shown["revisions"]):
        assert (facts.pop("container"), facts.pop("origin")) == (None, None)
    assert shown == imaged.json("cat", feed=old("vclust image show --json bare").stdout)
    imaged.sh("vclust image export bare@1 one.raw && vclust image export bare@2 two.raw")
    assert (imaged.home / "one.raw").read_bytes() == disk
    assert (imaged.home / "two.raw").read_bytes() == disk + bytes(1 << 20)
    assert imaged.sh("vclust alloc quick -- vclust save").out == "bare@3\n"


def test_an_exported_tiny_and_a_checkpoint_with_a_mount(imaged, old):
    imaged.write("shared/file", "text\n")
    remember = "vclust run -- sh -c 'echo kept >/memory; sleep 1000 >/dev/null 2>&1 &'"
    imaged.write("job", f"{remember} && vclust ckpt ck")
    old("vclust image export tiny tiny.tar; vclust alloc --mount shared:/src tiny:2 -- sh job")
    imaged.detach("-r ck")
    facts = "cat /memory /src/file; pidof sleep | wc -w; ping -c1 vm0 >/dev/null; echo >>/src/log"
    found = imaged.sh(f"vclust run -w vm1 -- sh -ec '{facts}'").out
    assert (found, (imaged.home / "shared/log").read_text()) == ("kept\ntext\n1\n", "\n")
    imaged.sh("echo 'exit 3 &>/log' | vclust task submit --wait --from -", 1)
    imaged.sh("vclust vm clock vm0 -9000d && vclust snapshot take one && vclust vm kill vm0")
    year = "vclust rewind one && vclust run -w vm0 -- date +%Y"
    assert imaged.sh(year).out == imaged.sh("date -ud '9000 days ago' +%Y").out
    imaged.sh("vclust cp job vm0: && vclust ckpt ck")
    assert "written by a later vclust" in old("vclust alloc -r ck -- true", status=2).err
    assert imaged.sh("vclust alloc -r ck -- vclust run -w vm0 -- cat /memory").out == "kept\n"
    imaged.sh("vclust image import tiny.tar earlier")
    found = imaged.lines("vclust run --new earlier:2 --mount shared:/src -- cat /src/file")
    assert found == ["vm0: text", "vm1: text"]


def test_a_checkpoint_of_a_guest_with_a_disk_and_no_video_card(imaged, old):
    imaged.write("disk.raw", boot_sector_disk())
    templates(imaged, "quick: {image: bare, cloud-init: no, memory: 128}")
    old("vclust image import disk.raw bare; vclust alloc quick -- vclust ckpt ck")
    for arguments, count in (("-r ck", 0), ("quick", 1)):
        imaged.detach(arguments)
        assert len(processes("-name", "-device VGA")) == count
        imaged.sh("vclust cancel")


def test_a_task_log_and_job_records(imaged, old):
    imaged.write("cases", "echo once >>ran; echo said\ncat late\nsleep 0 &\n")
    sweep = "vclust task submit --log log --resume --wait"
    old(f"vclust batch -W -J sweep -o out host -- {sweep} --from cases", status=1)
    old("vclust alloc -d host; vclust cancel")
    new_fields = {"ps --ended": {"cause": None}, "task list -j 1": {"index": None}}
    listed = {
        listing: [it | fields for it in json.loads(old(f"vclust {listing} --json").out)]
        for listing, fields in new_fields.items()
    }
    logs = [old(f"vclust logs {job}").out for job in (1, 2)]
    shown = json.loads(old("vclust show --json 1").out) | {"cause": None}
    shown["vms"][0] |= {"names": [], "addresses": {}}
    imaged.stop_etcd()
    assert {listing: imaged.json(f"vclust {listing} --json") for listing in listed} == listed
    assert [imaged.sh(f"vclust logs {job}").out for job in (1, 2)] == logs
    assert imaged.job(1) == shown
    imaged.sh("vclust wait sweep", 1)
    imaged.write("late", "now\n")
    assert imaged.sh(f"vclust alloc host -- sh -c 'echo $VCLUST_JOB_ID; {sweep}'").out == "3\n1-3\n"
    assert imaged.sh("vclust task output --log log; cat ran").out == "said\nnow\nonce\n"


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_a_checkpoint_of_a_debian_guest_with_a_drive(imaged, old):
    templates(imaged, "t: {image: debian, memory: 512M, persistent-drives: ['~/drive']}")
    old(f"vclust image import {debian_image.obtain()} debian")
    imaged.sh("truncate -s 20M drive; /usr/sbin/mke2fs -qt ext4 drive")
    remember = "mount /dev/vdb /mnt; echo disk >/file; echo memory >/run/file"
    imaged.write("job", f"vclust run -- sh -c '{remember}' && vclust ckpt ck")
    old("vclust alloc t -- sh job", timeout=900)
    imaged.detach("-r ck")
    read = "sudo sysctl -q vm.drop_caches=3; cat /file /run/file | sudo tee /mnt/both"
    assert imaged.sh(f"vclust ssh vm0 '{read}'").out == "disk\nmemory\n"
    imaged.sh("vclust save -d mine && vclust cancel", timeout=400)
    assert imaged.sh("/usr/sbin/debugfs drive -R 'cat both'").out == "disk\nmemory\n"
    assert imaged.sh("vclust run --new mine -- cat /file", timeout=900).out == "disk\n"


@pytest.mark.slow
def test_a_checkpoint_with_a_running_script_restores_and_is_refused_for_ckpt(imaged, old):
    imaged.write("script", "echo up; exec sleep 1000")
    old("vclust batch -b script -o out tiny")
    eventually(lambda: "up" in (imaged.home / "out").read_text(), 200)
    old("vclust ckpt ck")
    imaged.sh("vclust batch -W -r ck -- vclust run -- pidof sleep")
    assert "agent is from release 0.1.0" in imaged.sh("vclust batch -W -r ck --ckpt new", 125).err
