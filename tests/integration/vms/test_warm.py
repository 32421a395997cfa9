"""Clones, and the cache of warm images that they come from."""

import json
import os
import tempfile
import time
import zlib

import pytest

from tests.support.user import processes, wrap_qemu

IDENTITY = """
    head -c16 /dev/urandom | md5sum | cut -c-32
    cat /etc/machine-id /proc/sys/kernel/random/boot_id /sys/class/net/eth0/address
    ip -o -4 addr show eth0 | awk "{print \\$4}"; hostname; date +%s
"""


def starts(user):
    """How the VMs since the last call were started."""
    lines = [line for line in (user.home / "starts").read_text().splitlines() if "-kernel" in line]
    (user.home / "starts").write_text("")
    return [
        "source" if "share=on" in line else "clone" if "-incoming" in line else "cold"
        for line in lines
    ]


def test_each_clone_is_its_own_machine_within_a_cluster_and_between_two(vms):
    clusters = []
    for _ in range(2):
        before = int(time.time())
        lines = vms.sh(f"vclust run --new tiny:3 -- sh -c '{IDENTITY}'").out.splitlines()
        ranks = [[line[5:] for line in lines if line.startswith(f"vm{r}:")] for r in range(3)]
        *columns, clocks = zip(*ranks, strict=True)
        assert [len(set(column)) for column in columns] == [3] * 6
        assert all(before - 1 <= int(clock) <= time.time() for clock in clocks)
        clusters.append(columns[:3])
    for first, second in zip(*clusters, strict=True):
        assert not set(first) & set(second)


def test_what_a_clone_writes_reaches_no_other(vms):
    vms.sh("vclust run --new tiny -- touch /mark")
    assert "No such file" in vms.sh("vclust run --new tiny -- ls /mark", 1).err


@pytest.mark.slow
def test_a_warm_image_is_built_once_for_each_size_and_not_with_cold(imaged):
    wrap_qemu(imaged)
    for options, expected in [
        ("tiny --cold", ["cold"]),
        ("tiny:2", ["source", "clone", "clone"]),
        ("tiny --mount .:/home", ["clone"]),
        ("tiny --mem-per-cpu 160M", ["source", "clone"]),
        ("tiny", ["clone"]),
    ]:
        imaged.sh(f"vclust run --new {options} -- true")
        assert starts(imaged) == expected
    assert {path.stat().st_mode & 0o77 for path in imaged.local.glob("warm/*")} == {0}


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def overwrite(path):
    """As quietly as a user can: the size and the modification time stay."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 8)
        file.write(b"\xcc" * 4096)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.slow
def test_a_damaged_warm_image_is_rebuilt(imaged):
    wrap_qemu(imaged)
    imaged.sh("vclust run --new tiny -- true")
    (entry,) = imaged.local.glob("warm/*")
    starts(imaged)
    for name, damage in [
        ("memory", truncate),
        ("memory", overwrite),
        ("state", overwrite),
        ("warm.json", truncate),
    ]:
        damage(entry / name)
        assert imaged.lines("vclust run --new tiny -- hostname") == ["vm0"]
        assert starts(imaged) == ["source", "clone"]


@pytest.mark.slow
def test_a_warm_image_that_qemu_rejects_falls_back_to_a_cold_boot_and_is_rebuilt(imaged):
    wrap_qemu(imaged)
    imaged.sh("vclust run --new tiny -- true")
    (entry,) = imaged.local.glob("warm/*")
    truncate(entry / "state")
    record = json.loads((entry / "warm.json").read_text())
    record["state"] = zlib.crc32((entry / "state").read_bytes())
    (entry / "warm.json").write_text(json.dumps(record))
    starts(imaged)
    result = imaged.sh("vclust run --new tiny -- hostname")
    assert (result.out, starts(imaged)) == ("vm0\n", ["clone", "cold"])
    assert "booting cold" in result.err
    imaged.sh("vclust run --new tiny -- true")
    assert starts(imaged) == ["source", "clone"]


def test_a_warm_image_that_cannot_be_written_falls_back_to_a_cold_boot(imaged):
    result = imaged.sh("ulimit -f 200000; vclust run --new tiny -- hostname")
    assert result.out == "vm0\n"
    assert "booting cold" in result.err
    assert not list(imaged.local.glob("warm/*/memory"))


@pytest.mark.slow
def test_on_tmpfs_a_warm_image_has_all_its_room_from_the_start(imaged):
    imaged.configure("warm-cache-size: 200M\n")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        os.chown(directory, imaged.account.uid, -1)
        (imaged.local / "warm").symlink_to(directory)
        assert "is in memory" in imaged.sh("vclust run --new tiny -- true").err
        imaged.sh("vclust run --new tiny --mem-per-cpu 128M -- true")
        (memory,) = imaged.local.glob("warm/*/memory")
        assert memory.stat().st_blocks * 512 == 128 << 20


def test_a_clone_that_is_merely_late_leaves_the_warm_image_alone(vms):
    records = sorted(vms.local.glob("warm/*/warm.json"))
    said = vms.sh("VCLUST_JSON_ERRORS=1 vclust alloc tiny --boot-timeout 0.02 -- true", 125).err
    assert "within 0.02 s" in said
    assert '"cause":"guest"' in said
    assert sorted(vms.local.glob("warm/*/warm.json")) == records != []


@pytest.mark.slow
def test_the_cache_is_bounded_and_gc_never_harms_a_running_vm(imaged):
    imaged.configure("warm-cache-size: 150M\n")
    imaged.sh("vclust run --new tiny --mem-per-cpu 200M -- true")
    (old,) = imaged.local.glob("warm/*")
    job = imaged.detach("tiny")
    (used,) = imaged.local.glob("warm/*")
    assert used != old
    assert imaged.json("vclust gc --all --json") == []
    imaged.sh(f"rm {used}/memory; vclust run -- sh -c 'find /sys /bin >/dev/null'")
    assert processes("qemu")
    imaged.sh(f"vclust cancel {job}")


@pytest.mark.parametrize(("option", "left"), [("", 1), ("--all", 0)])
@pytest.mark.slow
def test_gc_removes_a_sound_warm_image_only_with_all(imaged, option, left):
    output = imaged.sh(f"vclust run --new tiny -- true && vclust gc {option}").out
    assert output.count(f"removed {imaged.local}/warm/") == 1 - left
    assert len(list(imaged.local.glob("warm/*"))) == left
