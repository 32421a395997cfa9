"""Named volumes, single files and secrets."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support import current_qemu, kernels
from tests.support.containers import busybox_system, entry, host_program, write_image
from tests.support.guests import offline
from tests.support.user import eventually, processes

slow = pytest.mark.slow
ONE = """
services:
  db:
    <<: *base
    command: sleep 999
    volumes:
      - data:/seed
      - ./site.conf:/etc/site.conf:ro
      - ./notes:/notes
    tmpfs: /scratch:size=1m
    secrets: [password]
    configs: [{source: motd, target: /motd, uid: "1234", mode: 0400}]
volumes: {data: }
secrets: {password: {file: password}}
configs: {motd: {content: hello}}
"""
SHARED = """
services:
  a: {<<: *base, command: sleep 999, volumes: ["data:/seed"], deploy: {replicas: 2}}
  b:
    <<: *base
    command: sleep 999
    volumes: ["data:/data:ro", "./in:/data/in", "./in/given:/given"]
volumes: {data: }
"""


@pytest.fixture
def shop(owner):
    owner.compose(ONE)
    for name, text in (("site.conf", "first"), ("notes", "old\n"), ("password", "sesame")):
        owner.write(f"shop/{name}", text)
    return owner


def run(user, script, vm="vm0", status=0):
    return user.sh(f"vclust run -w {vm} -- sh -ec '{script}'", status).out.split()


def test_a_volume_outlasts_its_job_and_a_checkpoint_and_files_come_alone(shop):
    job = shop.detach("-f shop/compose.yaml")
    assert run(shop, "stat -c %u /seed /seed/first; stat -c %u:%a /motd") == [
        "1234",
        "7",
        "1234:400",
    ]
    assert run(shop, "cat /run/secrets/password; ls -A /dev/.vclust/links/*") == ["sesamefile"]
    run(shop, "echo new >>/notes; rm /seed/first; echo 1 >/seed/rows; chown 99:98 /seed/rows")
    run(shop, "echo x >/etc/site.conf || dd if=/dev/zero of=/scratch/x bs=1M count=2", status=1)
    assert (shop.home / "shop/notes").read_text() == "old\nnew\n"
    for command in ("volume delete shop_data", "alloc -f shop -- true"):
        assert f"in use by vm0 of job {job}" in shop.sh(f"vclust {command}", 2).err
    shop.sh("vclust ckpt ck")
    assert (shop.home / "shop/notes").stat().st_nlink == 1

    shop.detach("-r ck")
    shop.write("shop/site.conf", "second")
    eventually(lambda: run(shop, "cat /etc/site.conf") == ["second"])
    run(shop, "echo restored >>/notes; echo 2 >>/seed/rows")
    assert [it["state"] for it in shop.json("vclust service list --json")] == ["running"]
    shop.sh("vclust cancel")
    assert (shop.home / "shop/notes").read_text() == "old\nnew\nrestored\n"
    assert "the volume shop_data" in shop.sh("vclust alloc -r ck -- true", 2).err

    script = "vclust run -- sh -c 'ls /seed; cat /seed/rows; stat -c %u:%g /seed/rows'"
    assert shop.sh(f"vclust alloc -f shop -- {script}").out.split() == ["rows", "1", "2", "99:98"]
    (volume,) = shop.json("vclust volume list --json")
    assert (volume["name"], volume["project"], volume["used_by"]) == ("shop_data", "shop", None)
    assert "Did you mean 'shop_data'" in shop.sh("vclust volume delete shop_dta", 2).err
    shop.sh("vclust volume delete shop_data")
    assert not list((shop.home / ".local/share/vclust/volumes").iterdir())


@slow
def test_what_was_synced_outlasts_a_killed_vm(shop):
    job = shop.detach("-f shop")
    run(shop, "echo committed | dd of=/seed/log conv=fsync")
    (qemu,) = processes("qemu-system", f"vclust-{job}-vm0")
    qemu.kill()
    shop.sh(f"vclust wait {job}", 125)
    assert shop.sh("vclust alloc -f shop -- vclust run -- cat /seed/log").out == "committed\n"
    (disk,) = shop.home.glob(".local/share/vclust/volumes/*/disk.qcow2")
    subprocess.run(["qemu-img", "check", "-q", disk], check=True)


@slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("is_current", [False, True], ids=["Debian 12", "QEMU 10 and Linux 6.12"])
def test_vms_share_a_volume_with_owners_and_locks_also_after_a_reboot_and_a_restore(
    owner, is_current
):
    if is_current:
        owner.env |= current_qemu.environment()
        offline(owner, f"kernel: {kernels.newer()}")
    write_image(
        owner.home / "locks",
        busybox_system(),
        host_program("/bin/flock"),
        [entry("seed/first", b"of the image")],
    )
    owner.sh("vclust image import ./locks box")
    owner.compose(SHARED)
    owner.write("shop/in/given", "")
    owner.sh("vclust alloc -f shop --project-name other -- true", 126)  # no /data/in, read-only
    owner.compose(SHARED.replace(":ro", ""))
    owner.detach("-f shop")
    add = r"n=\$(cat /seed/count); sleep .1; echo \$((n + 1)) >/seed/count"
    count = f'for n in 1 2 3 4 5; do flock /seed/lock sh -c "{add}"; done'
    run(owner, count, "a")
    run(owner, "chown 99 /seed/count", "a-2")
    assert run(owner, "cat /data/count; stat -c %u /data/count; ls /data/in", "b") == [
        "10",
        "99",
        "given",
    ]
    owner.sh("vclust reset a-2")
    eventually(lambda: run(owner, "cat /seed/first", "a-2", None) == ["of", "the", "image"], 90)
    owner.sh("vclust ckpt ck")
    owner.detach("-r ck")
    run(owner, "echo last >/data/last; echo written >/given", "b")
    assert (owner.home / "shop/in/given").read_text() == "written\n"
    owner.sh("vclust cancel")
    assert owner.sh("vclust alloc -f shop -- vclust run -w vm0 -- cat /seed/last").out == "last\n"


@slow
def test_a_file_on_another_file_system_is_shared_and_nothing_stays_beside_it(owner):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as place:
        (file := Path(place, "table")).write_text("old\n")
        for path in (place, file):
            os.chown(path, owner.account.uid, owner.account.gid)
        service = f"{{<<: *base, command: sh -c 'echo new >>/t', volumes: ['{file}:/t']}}"
        owner.compose(f"services:\n  a: {service}")
        owner.sh("vclust alloc -f shop --exit-code-from a")
        assert (os.listdir(place), file.read_text()) == (["table"], "old\nnew\n")


@slow
def test_a_read_only_root_keeps_its_anonymous_volumes_and_a_saved_image_has_no_secret(shop):
    extra = (
        "      - ./src:/seed2\n      - /cache\n    environment: [TOKEN=hush]\n    read_only: true"
    )
    shop.compose(ONE.replace("    tmpfs:", f"{extra}\n    tmpfs:"))
    shop.detach("-f shop")
    shop.sh("vclust ckpt ck")
    shop.detach("-r ck")
    run(shop, "touch /cache/new /scratch/x /seed2/y")
    run(shop, "touch /new", status=1)
    shop.sh("vclust save db --dest kept && vclust cancel")
    script = "cat /run/secrets/password; echo ${TOKEN:-none}"
    assert shop.sh(f"vclust run --image kept -- sh -c '{script}'").out == "none\n"


@slow
def test_a_batch_stack_outlasts_its_time_limit_while_a_dependency_still_runs(owner):
    owner.compose("""
services:
  count:
    <<: *base
    command: sh -c 'n=0; until [ -e /stop ]; do echo $$((n += 1)); sleep .2; done'
    volumes: ["data:/data"]
  last:
    <<: *base
    command: sh -c 'echo last; exit 6'
    depends_on: {count: {condition: service_completed_successfully}}
volumes: {data: }
""")
    limits = "-t 0:45 --ckpt-margin 0:30 --ckpt ck"
    owner.sh(f"vclust batch -W {limits} -o out -f shop --exit-code-from last", 75)
    owner.compose("this is not read again")
    owner.sh("vclust batch -W -t 0:45 -r ck", 75)
    numbers = [line.split()[-1] for line in (owner.home / "out").read_text().splitlines()]
    numbers = [int(it) for it in numbers if it.isdigit()]
    assert len(numbers) > 20
    assert numbers == [*range(1, len(numbers) + 1)]


@slow
def test_a_guest_cannot_lead_a_copied_file_to_another_of_the_hosts(shop):
    shop.compose(ONE.replace("./notes:/notes", ".:/project"))
    shop.write("private", "not for guests")
    shop.detach("-f shop")
    run(shop, "rm /project/password; busybox ln -s ../private /project/password")
    shop.write("shop/site.conf", "second")
    eventually(lambda: run(shop, "cat /etc/site.conf") == ["second"])
    assert run(shop, "sleep 1; cat /run/secrets/password") == ["sesame"]
    shop.sh("vclust cancel")


@slow
def test_a_shared_volume_is_filled_in_order_and_outlasts_its_users_without_a_launcher(owner):
    owner.compose("""
services:
  proxy:
    <<: *base
    command: [sh, -c, "trap 'sleep 4; echo late >/bin2/last; exit' TERM; sleep 999 & wait"]
    volumes: ["static:/bin2", "own:/own"]
    depends_on: [app]
    image: other
  app: {<<: *base, command: sleep 999, volumes: ["static:/seed"]}
volumes: {static: , own: }
""")
    write_image(owner.home / "other", busybox_system(), [entry("bin2/welcome")], Env=["PATH=/bin"])
    owner.sh("vclust image import ./other other")
    launcher = owner.start("exec vclust alloc -f shop -- sh -c 'echo; exec sleep 999'")
    assert launcher.stdout.readline()
    launcher.kill()
    eventually(lambda: not processes("qemu-system"), 60)
    found = owner.sh("vclust alloc -f shop -- vclust run -w app -- ls /seed").out
    assert found.split() == ["first", "last"]
