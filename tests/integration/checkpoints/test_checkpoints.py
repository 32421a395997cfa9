import json
import re
from glob import glob

import pytest

from tests.support.conversation import CONVERSATION, say
from tests.support.guests import offline, with_9p
from tests.support.killing import HOLD_SEAL
from tests.support.user import TWO_CPUS, eventually, processes


def generations(user):
    return sorted(path.name for path in user.home.glob("ck/files-*"))


def test_memory_connections_and_mounts_survive_any_number_of_restores(vms):
    vms.write("shared/file", "text\n")
    job = offline(vms).detach(f"{TWO_CPUS} --mount shared:/src tiny:2")
    assert vms.sh(CONVERSATION + say(40)).out == "40\n"
    attached = vms.start("exec vclust run -w vm0 -- sh -c 'echo; exec sleep 1000'")
    attached.stdout.readline()
    vms.sh("vclust ckpt --continue ck")
    assert vms.sh(f"{say(2)}; vclust run -w vm0 -- cat /src/file").out == "42\ntext\n"
    vms.sh("vclust ckpt ck; mv ck moved")
    assert b"saved as a checkpoint" in attached.communicate(timeout=30)[1]
    assert (vms.job(job)["state"], len(list(vms.home.glob("moved/files-*")))) == ("completed", 1)
    assert "-c cannot apply" in vms.sh("vclust alloc -c1 -r moved", 2).err
    facts = "nproc; cat /src/file; pidof sleep | wc -w; head -c9 /dev/urandom | base64"
    vms.write("again.sh", f"{say(8)}; vclust run -w vm0 -- sh -c '{facts}'")
    first = vms.sh("vclust alloc -r moved -- sh again.sh").out.split()
    vms.sh("vclust batch -W -r moved -E again.sh -o out")
    second = (vms.home / "out").read_text().split()
    assert first[:4] == second[:4] == ["50", "2", "text", "1"]
    assert first[4] != second[4]


def test_a_busy_mount_or_a_host_rank_is_refused_by_name_and_nothing_changes(vms):
    vms.write("shared/file", "")
    job = with_9p(vms).detach("--mount shared:/a --mount shared:/b tiny:2")
    vms.sh("vclust run -w vm1 -- sh -c 'cd /a; sleep 1000 >/dev/null 2>&1 &'")
    said = vms.sh("vclust ckpt ck", 2).err
    assert re.search(r"vm1: the mount /a is busy, as process \d+ \(sleep\) uses /a\.", said)
    assert "install QEMU 8.2 and virtiofsd 1.11" in said
    vms.sh("vclust run -w vm0 -- mount --bind /b /mnt")
    assert "vm0: the mount /mnt is a bind mount" in vms.sh("vclust ckpt ck", 2).err
    assert "has other files" in vms.sh("vclust ckpt shared", 2).err
    assert "has no disk" in vms.sh("vclust save", 2).err
    vms.sh(f"vclust run -- ls /a/file /b/file && vclust cancel {job}")
    assert "vm0 is a host rank" in vms.sh("vclust alloc host -- vclust ckpt ck", 2).err
    assert not (vms.home / "ck").exists()


@pytest.mark.slow
def test_no_write_to_a_mount_is_lost_and_two_jobs_can_save_to_one_directory(vms):
    vms.write("shared/file", "")
    writer, other = offline(vms).detach("--mount shared:/src tiny"), vms.detach("tiny")
    loop = (
        "i=0; until [ -e /stop ]; do i=$((i + 1)); echo $i >>/src/log; usleep 20000; done; echo $i"
    )
    writing = vms.start(f"vclust run -j {writer} -- sh -c '{loop}'")
    eventually((vms.home / "shared/log").exists)
    both = f"vclust ckpt -j {other} --continue ck & vclust ckpt -j {writer} --continue ck"
    for _ in range(2):  # it is refused in a moment when the file is open
        eventually(lambda: not vms.sh(f"{both}; s=$?; wait; exit $s", None).returncode, 120)
    vms.sh(f"vclust run -j {writer} -- touch /stop")
    count = int(writing.communicate(timeout=60)[0])
    assert (vms.home / "shared/log").read_text().split() == [str(n + 1) for n in range(count)]
    vms.sh(f"vclust cancel {writer} {other}; vclust alloc -r ck -- true")


def test_a_full_disk_leaves_the_cluster_running_and_the_earlier_checkpoint_whole(vms):
    vms.write(
        "fill.sh",
        """set -e
        vclust ckpt --continue small/ck
        vclust run -- touch /later
        cat /dev/zero >small/rest 2>/dev/null || truncate -s -10M small/rest
        vclust ckpt small/ck || echo status $?
        vclust run -- ls /later
        ls small/ck | wc -l""",
    )
    script = "mount -t tmpfs -o size=160M small small; vclust alloc tiny -- sh fill.sh"
    script += "; vclust alloc -r small/ck -- vclust run -- sh -c 'ls /later || echo earlier'"
    offline(vms).write("outer.sh", script)
    done = vms.sh("mkdir small; unshare --map-current-user --keep-caps --mount sh outer.sh")
    assert "No space left on device" in done.err
    assert done.out.split() == ["status", "125", "/later", "2", "earlier"]


def test_a_kill_part_way_does_too_and_damage_is_refused_before_any_job(vms):
    vms.write("shared/file", "")
    offline(vms).write("hook/sitecustomize.py", HOLD_SEAL)
    job = vms.sh("PYTHONPATH=~/hook vclust alloc -d --mount shared:/src tiny:2").out.strip()
    vms.sh("vclust ckpt --continue ck; touch hold")
    earlier = generations(vms)
    (node,) = processes("vclust.node")
    client = vms.start("exec vclust ckpt ck")
    eventually(lambda: glob(f"{vms.home}/ck/files-*/.*") or (vms.home / "held").exists())
    node.suspend()
    client.kill()
    node.resume()
    eventually(lambda: generations(vms) == earlier)
    vms.sh(f"vclust run -- ls /src/file && vclust cancel {job} && vclust alloc -r ck -- true")
    jobs = vms.json("vclust ps --ended --json")
    manifest = json.loads((vms.home / "ck/manifest.json").read_text())
    memory = f"{earlier[0]}/{manifest['vms'][1]['memory_file']}"
    for damage, cause in (
        (f"printf xyz | dd of={memory} bs=1 seek=500000 conv=notrunc", "has changed"),
        (f"truncate -s -1 {memory}", "another size"),
        ('sed -i \'s/"cpus": 1/"cpus": 2/\' manifest.json', "not as it was written"),
        ('sed -i \'s/"format": 2/"format": 3/\' manifest.json', "later vclust"),
        ("rm manifest.json", "not a checkpoint"),
    ):
        assert cause in vms.sh(f"(cd ck; chmod -R u+w .; {damage}); vclust alloc -r ck", 2).err
    assert vms.json("vclust ps --ended --json") == jobs
