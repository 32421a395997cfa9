"""VMs whose root is a container image."""

import random

import pytest

from tests.support import current_qemu
from tests.support.containers import CAPABILITY, entry, program, small_system, symlink, write_image
from tests.support.guests import NO_USER_NAMESPACES, templates

TOOLS = "/.vclust/bin"


def test_commands_get_the_images_settings_and_no_boot_is_spent_on_it(owner):
    warm = set(owner.local.glob("warm/*/state"))
    assert owner.sh(f"{NO_USER_NAMESPACES} vclust run --image ./app").out == "entry and $cmd\n"
    assert set(owner.local.glob("warm/*/state")) == warm
    facts = "echo $(id) $(pwd) $GREETING $PATH $HOME"
    owner.write(
        "job",
        f"""set -e; vclust run -w vm0 -- sh -c '{facts}'
        vclust run -w vm1 --user root:staff --cwd /etc --env GREETING=mine -- sh -c '{facts}'
        vclust run -w vm0 --user root -- {TOOLS}/ping -qc1 vm1 >/dev/null""",
    )
    assert owner.sh("vclust alloc --image app 2 -- sh job").out.splitlines() == [
        "uid=1234(app) gid=2345(app) groups=50(staff),2345(app)"
        " /made/here two words /bin /home/app",
        "uid=0(root) gid=50(staff) /etc mine /bin /root",
    ]
    owner.python("""
import vclust
with vclust.allocate(image="app", disks="64M:/d") as cluster:
    assert cluster.run(["sh", "-c", "echo >/d/f && cat /version"]).stdout == b"1\\n"
""")
    for words, cause in {
        "run --image tiny": "has no ENTRYPOINT or CMD",
        "alloc --image app host": "--image needs a VM",
        "alloc --image app 0": "must be a whole number from 1",
        "image resize app +1G": "give its VMs a --disk",
        "alloc --disk 1M:/d tiny": "64M to 4T",
        "alloc --disk 1G:/d --mount .:/d tiny": "two directories are mounted on '/d'",
    }.items():
        assert cause in owner.sh(f"vclust {words}", 2).err


def test_an_image_of_one_program_has_copies_tasks_services_scripts_and_modules(owner):
    write_image(
        owner.home / "bare",
        [program("echo"), symlink("home", "var/home")],
        User="4321",
        Entrypoint=["/echo", "hi"],
    )
    owner.write("note", "text\n")
    owner.write(
        "job",
        f"""set -e
        vclust cp note vm0:/in; vclust cp vm0:/in out; cat out
        vclust run -- {TOOLS}/id
        echo '/echo task && /echo done' | vclust task submit -W --from - >/dev/null
        vclust task output 1
        vclust service start --settle 0.1 idle -- {TOOLS}/sleep 99 >/dev/null
        vclust run --user 0 -- sh -c 'modprobe sch_netem && {TOOLS}/ip link add name one type dummy'
        vclust run -- {TOOLS}/ls -d /sys/module/sch_netem /sys/module/dummy""",
    )
    assert owner.sh("vclust alloc --image ./bare -- sh job").out.splitlines() == [
        *("text", "uid=4321 gid=0 groups=0", "task", "done"),
        *("/sys/module/dummy", "/sys/module/sch_netem"),
    ]
    owner.write("script", "/echo scripted")
    owner.sh("vclust batch -W -o log -b script --image bare")
    assert (owner.home / "log").read_text() == "scripted\n"


def test_the_root_and_a_disk_outlast_a_checkpoint_and_a_reboot_and_save_keeps_the_root(owner):
    run = "vclust run --user root --"
    owner.detach("--image ./app --disk 1G:/data")
    owner.sh(f"{run} sh -c 'echo root >/kept; echo disk >/data/kept'; vclust ckpt ck")
    owner.sh("vclust image delete app; vclust gc; vclust alloc -d -r ck")
    owner.sh(f"{run} sh -c 'echo later >>/kept; {TOOLS}/reboot'; sleep 0.5", None)
    assert owner.sh("vclust run -- sh -c 'cat /kept /data/kept; id -un'").out.split() == [
        *("root", "later", "disk", "app")
    ]
    assert owner.sh("vclust save vm0 --dest mine && vclust cancel").out == "mine@1\n"
    owner.sh("vclust image export mine file && vclust image import --site file shared")
    assert owner.sh("vclust run --image site:shared").out == "entry and $cmd\n"
    assert owner.sh("vclust run --new shared -- sh -c 'cat /kept; ls /data'").out == "root\nlater\n"


def test_a_blank_disk_is_each_clones_own_and_has_its_size(owner):
    script = "echo $VCLUST_RANK >>/a/f; cat /a/f; ls '/a/b c'; blockdev --getsize64 /dev/vdd"
    run = f"vclust run --new tiny:2 --disk '100M:/a/b c' --disk 2T:/a -- sh -c \"{script}\""
    found = owner.sh(run.replace("$", "\\$"))
    assert sorted(found.out.splitlines()) == [
        *("vm0: 0", f"vm0: {2 << 40}", "vm1: 1", f"vm1: {2 << 40}")
    ]
    assert found.err == ""


NAT = """
ip link set lo up; ip link add out type veth peer name far; ip link set far up
ip address add 192.0.2.1/24 dev out; ip link set out up; ip route add default via 192.0.2.9
printf 'nameserver 127.0.0.53\\nsearch example.test\\n' >resolv
mount --bind resolv /etc/resolv.conf
dnsmasq -d -C /dev/null -R -h -z -a 127.0.0.53 --host-record=web.example.test,192.0.2.7 2>dns &
ip address add 192.0.2.7/24 dev out; mkdir www; echo served >www/index.html
busybox httpd -f -p 192.0.2.7:8000 -h www &
trap "kill $(jobs -p | xargs)" EXIT
setpriv --inh-caps=-all --ambient-caps=-all "$@"
"""


@pytest.mark.parametrize("nat", ["yes", pytest.param("user", marks=pytest.mark.slow)])
def test_nat_reaches_a_server_by_name_through_the_hosts_own_resolver(owner, nat):
    """The host is a network namespace with no way out, whose resolver is on its loopback."""
    owner.configure("grace-period: 1\netcd-idle-time: 0.1\n")
    templates(owner, f"t: {{inherits: tiny, nat: {nat}}}")
    owner.write("host", NAT)
    apart = "PATH=$PATH:/usr/sbin unshare --map-current-user --keep-caps --net --mount bash -e host"
    run = f"vclust run --new t --image ./app -- {TOOLS}/wget -qO- http://web:8000/"
    assert owner.sh(f"{apart} {run}").out == "served\n"


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("start", ["--cold", ""])
def test_the_guests_kernel_reads_a_large_image_as_it_was_made(owner, start):
    if not start:
        owner.env |= current_qemu.environment()
    big = random.Random(1).randbytes(200 << 20)
    files = [entry(f"many/{n}", b"%d" % n) for n in range(40_000)]
    special = entry("ping", mode=0o4711, uid=70_000, attributes={"security.capability": CAPABILITY})
    layers = small_system(), [entry(f"big{n}", big) for n in range(3)], [*files, special]
    write_image(owner.home / "large", *layers, pack=bytes)
    script = (
        "md5sum <big2; ls many | wc -l; cat many/39999; echo; stat -c %a:%u ping; rm big*; sync"
    )
    run = f"vclust run {start} --image ./large --env PATH={TOOLS} -- sh -ec '{script}; dmesg'"
    found = owner.sh(run, timeout=800).out
    md5 = owner.sh("md5sum", feed=big).out
    assert found.startswith(f"{md5}40000\n39999\n4711:70000\n")
    assert "EXT4-fs error" not in found


@pytest.mark.slow
def test_an_imported_tiny_has_its_modules_and_boots_containers_where_no_kernel_is(owner):
    owner.sh("vclust image export tiny file && vclust image import file tiny")
    owner.configure("nat: false\nkernel: /none\n")
    for new in ("--new tiny", "--image ./app --user root"):
        owner.sh(f"vclust run {new} -- sh -c '/.vclust/bin/modprobe tun && ls /sys/module/tun'")


@pytest.mark.slow
def test_a_host_whose_busybox_needs_libraries_still_gives_a_container_its_tools(owner):
    owner.sh("apt-get -qq download busybox && dpkg-deb -x busybox_*.deb dynamic")
    owner.env["VCLUST_BUSYBOX"] = str(next(owner.home.glob("dynamic/**/bin/busybox")))
    assert owner.sh(f"vclust run --image ./app -- {TOOLS}/echo works").out == "works\n"
