"""Guests with systemd and cloud-init. A boot takes a minute or more, so each test checks much."""

import pytest

from tests.support import current_qemu, debian_image, rhel_qemu
from tests.support.counting import assert_counted
from tests.support.guests import NO_SLIRP, offline, templates
from tests.support.reader import CTRL_D, reading
from tests.support.user import eventually, wrap_qemu

pytestmark = pytest.mark.timeout(1400)
MIXED = """
head:
  image: debian
  memory: 512M
  persistent-drives: ['~/drive']
  custom-args: [-qmp, 'unix:%{homedir}/qmp,server=on,wait=off']
  user-data:
    hostname: head
    users: [{name: OWNER, groups: [adm, lab], shell: /bin/dash}]
    manage_etc_hosts: true
    runcmd: ['getent hosts vm0 worker vm2 >/resolved; true']
worker:
  image: debian
  memory: 512M
  warm: true
  user-data: {hostname: worker, preserve_hostname: false, manage_etc_hosts: true}
"""
THROTTLE = """
import json, socket
with socket.socket(socket.AF_UNIX) as monitor:
    monitor.connect("qmp")
    answers = (it for it in map(json.loads, monitor.makefile()) if {"return", "error"} & set(it))
    def ask(command, **arguments):
        monitor.send(json.dumps({"execute": command, "arguments": arguments}).encode())
        return next(answers)["return"]
    ask("qmp_capabilities")
    (drive,) = (it for it in ask("query-block") if it["inserted"]["node-name"] == "drive0")
    free = dict.fromkeys(("bps", "bps_rd", "iops", "iops_rd", "iops_wr"), 0)
    ask("block_set_io_throttle", id=drive["qdev"], bps_wr=%d, **free)
"""
FILL = """
mount /dev/vdb /mnt
stop='/bin/sh -c "sleep 3; echo stopped >/mnt/last"'
systemd-run -q -p RemainAfterExit=yes -p "ExecStop=$stop" true
yes | head -c 40000000 >/mnt/file
"""


def fill_slow_drive(owner, rate):
    owner.python(THROTTLE % rate)
    owner.sh("vclust run -w vm0 -- sh -e", feed=FILL.encode())


def check_drive(owner):
    read = "/usr/sbin/debugfs drive -R"
    assert (
        owner.sh(f"{read} 'cat file' | grep -cx y; {read} 'cat last'").out == "20000000\nstopped\n"
    )
    assert "needs_recovery" not in owner.sh(f"{read} features").out


def start(owner, definition):
    templates(owner, MIXED.replace("OWNER", owner.account.name))
    owner.sh("truncate -s 100M drive; /usr/sbin/mke2fs -qt ext4 drive")
    client = owner.start(f"exec vclust alloc --boot-timeout 1000 {definition} -- sh -c 'echo; cat'")
    assert client.stdout.readline(), client.stderr.read()
    return client


def follow_images(owner, request):
    owner.write("input.dat", "")
    owner.write("src/main.c", "")
    login = [("$ ", "echo I am $(id -un)\n"), (f"I am {owner.account.name}", CTRL_D)]
    with reading(owner, request, seconds=1100) as reader:
        reader.follow(dialogues={"# as yourself": login})
    assert reader.lines("root@vm0") == ["root"]
    assert reader.lines("ssh -F") == ["input.dat", "src:", "main.c"]
    assert reader.lines("vclust save")[-1] == "mine@1"
    assert "mine" in reader.text("image list")


@pytest.mark.slow
@pytest.mark.guide("images")
def test_the_guide_to_images(user, request):
    (offline(user).home / "debian-12-genericcloud-amd64.qcow2").symlink_to(debian_image.obtain())
    follow_images(user, request)
    user.sh("vclust cancel")


@pytest.mark.guide("images", "Logging in", "Keeping a disk")
def test_a_guest_takes_its_user_data_and_a_login_and_its_end_loses_nothing(owner, request):
    client = start(owner, "--disk 1G:/data head")
    assert owner.sh("vclust ssh vm0 'touch /data/own; findmnt -no fstype /data'").out == "ext4\n"
    facts = "id -un; sudo id -un; hostname; echo $SHELL; id -Gn | grep -o lab; cut -c-10 /resolved"
    assert owner.sh(f"vclust ssh vm0 '{facts}'").out.split() == [
        *(owner.account.name, "root", "head", "/bin/dash", "lab", "10.200.0.1")
    ]
    follow_images(owner, request)
    owner.sh("vclust run -- sed -i 's/^passwd:.*/passwd: sss/' /etc/nsswitch.conf")
    owner.sh("vclust run -- sed -i s/sss/files/ /etc/nsswitch.conf")  # the agent still finds root
    fill_slow_drive(owner, 2_000_000)
    error = client.communicate(timeout=600)[1]
    assert client.returncode == 0, error
    check_drive(owner)


@pytest.mark.slow
def test_cold_and_warm_guests_form_one_cluster_and_say_when_they_stop(owner):
    client = start(owner, "head,worker:2")
    assert owner.sh("vclust ssh vm1 ssh vm0 hostname").out == "head\n"
    facts = (
        "echo $(hostname) $(ls /sys/class/net) $(for name in head worker vm0 vm1 vm2;"
        " do getent ahostsv4 $name | grep -om1 ^10[.0-9]*; done)"
    )
    assert owner.lines(f"vclust run -- sh -c '{facts}'") == [
        f"vm{rank}: {name} eth0 lo nat0 10.200.0.1 10.200.0.{own} 10.200.0.1 10.200.0.2 10.200.0.3"
        for rank, (name, own) in enumerate([("head", 2), ("worker", 2), ("worker", 3)])
    ]
    assert len(owner.lines("vclust run -w vm0 -- cat /resolved")) == 3
    ids = owner.lines("vclust run -- cat /proc/sys/kernel/random/boot_id | cut -c6-")
    assert len(set(ids)) == 3
    owner.sh("vclust run -w vm1 --user nobody -- unshare -r --pid --fork --mount-proc true")
    logged = "vclust run -w vm1 -- sh -c 'logger marker; journalctl -b | grep marker'"
    eventually(lambda: not owner.sh(logged, None).returncode, 120)
    error = owner.sh("vclust run -w vm2 -- sh -c 'echo c >/proc/sysrq-trigger'", 125).err
    assert "its kernel panicked" in error
    owner.sh("vclust run -w vm1 -- halt", None)
    states = ["running", "halted", "panicked"]
    eventually(lambda: [vm["state"] for vm in owner.job("")["vms"]] == states, 200)
    owner.sh("vclust run -w vm0 -- mount /dev/vdb /mnt && vclust reset vm0")
    error = client.communicate(timeout=600)[1]  # while vm0 boots
    assert client.returncode == 0, error


@pytest.mark.slow
def test_a_guest_is_ready_after_the_reboot_of_its_user_data_and_cancel_waits_for_its_drive(owner):
    templates(owner, MIXED.replace("hostname: head", "power_state: {mode: reboot}"))
    owner.sh("truncate -s 100M drive; /usr/sbin/mke2fs -qt ext4 drive")
    job = owner.sh("vclust alloc -d --boot-timeout 1000 head", timeout=1100).out.strip()
    boots = "journalctl -q --list-boots | wc -l; sleep 10"
    assert owner.sh(f"vclust run -w vm0 -- sh -c '{boots}'").out == "2\n"
    fill_slow_drive(owner, 500_000)
    owner.sh("vclust cancel", timeout=400)
    assert owner.job(job)["state"] == "cancelled"
    check_drive(owner)


@pytest.mark.slow
def test_under_rhels_qemu_without_slirp_a_guest_boots_by_uefi_with_a_mount(owner):
    rhel_qemu.install(owner)
    wrap_qemu(owner, before=NO_SLIRP)
    templates(owner, "t: {image: debian, firmware: uefi}")
    owner.write("d/file", "shared\n")
    # The guest's wait for its network ends well only if no card is left asking for DHCP.
    facts = (
        "cat /d/file; ls -d /sys/firmware/efi; ip -br -4 address show nat0 | grep -o 10.*24;"
        " systemctl is-active systemd-networkd-wait-online"
    )
    run = f"vclust run --new t --mount d:/d --boot-timeout 1000 -- sh -c '{facts}'"
    found = owner.sh(run, timeout=1100).out.split()
    assert found == ["shared", "/sys/firmware/efi", "10.0.2.15/24", "active"]


@pytest.mark.slow
def test_virtiofs_loses_no_line_and_makes_no_set_id_program(owner):
    templates(
        owner, "t: {image: debian, mount-points: {d: {path: ~/d, guest-path: /d, type: virtio-fs}}}"
    )
    script = """
        cd /d; for i in $(seq 50); do echo $i >>log; done; f=file$VCLUST_RANK; touch $f
        ! chmod 4755 $f && ! chmod 2755 $f && mkdir $f.d && chmod 2750 $f.d &&
        ! python3 -c "import os; os.open(\\"$f.new\\", os.O_CREAT, 0o4755)" 2>/dev/null
    """
    owner.sh("mkdir -m 2775 d")
    owner.sh(f"vclust run --new t:2 --boot-timeout 1000 -- sh -c '{script}'", timeout=1100)
    found = owner.sh("wc -l <d/log; find d -type f -perm /6000; stat -c %a d/file0.d").out
    assert found.split() == ["100", "2750"]


@pytest.mark.slow
def test_one_warm_image_serves_clones_with_mounts_and_disks_which_can_be_saved(owner):
    owner.env |= current_qemu.environment()
    templates(owner, "t: {image: debian, warm: true, memory: 512M}")
    owner.sh("mkdir d; vclust alloc --boot-timeout 1000 t -- true", timeout=1100)
    (state,) = owner.local.glob("warm/*/state")
    made = state.stat().st_mtime_ns
    assert owner.sh("vclust alloc -d --mount d:/d --disk 1G:/data t:2").err == ""
    owner.sh("vclust ssh vm1 'echo one >/d/own; echo two >/data/own' && vclust ckpt ck")
    read = "vclust ssh vm1 'cat /d/own /data/own; stat -c %U /d/own; findmnt -no fstype /d'"
    found = owner.sh(f"vclust alloc -r ck -- {read}").out
    assert found.split() == ["one", "two", owner.account.name, "virtiofs"]
    assert [it.stat().st_mtime_ns for it in owner.local.glob("warm/*/state")] == [made]


@pytest.mark.slow
def test_a_job_that_saves_itself_often_goes_on_with_its_script_and_its_disk(owner):
    templates(owner, "t: {image: debian, warm: true, memory: 512M}")
    loop = "until [ -e /stop ]; do i=$((i + 1)); echo $i | tee -a /root/own; sync; sleep 0.2; done"
    owner.write("script", f"{loop}; seq $i | cmp - /root/own && echo last $i")
    batch = "vclust batch --boot-timeout 1000 --ckpt ck --ckpt-every 0:02 -b script -o out t"
    job = owner.sh(batch).out.strip()
    eventually(lambda: owner.sh(f"vclust logs {job}").out.count("with a pause") > 2, 1100)
    owner.sh(f"vclust ckpt ck; vclust wait {job}", 75, timeout=400)
    job = owner.sh("vclust batch --ckpt-every 60 -r ck").out.strip()
    owner.sh(f"vclust run -- touch /stop; vclust wait {job}", timeout=400)
    assert_counted((owner.home / "out").read_text())


@pytest.mark.slow
def test_user_data_of_the_command_line_lets_in_a_key_that_ssh_is_given_as_in_pcocc(owner):
    key = owner.sh("ssh-keygen -qt ed25519 -N '' -f key; cat key.pub").out.strip()
    owner.write("data.yaml", f"users: [{{name: visitor, ssh_authorized_keys: ['{key}']}}]\n")
    owner.write("login.sh", "vclust ssh -- -i key -o BatchMode=yes visitor@vm0 id -un")
    alloc = "vclust alloc --boot-timeout 1000 --user-data data.yaml -E login.sh --image debian"
    assert owner.sh(alloc, timeout=1300).out == "visitor\n"
