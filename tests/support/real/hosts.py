"""A Slurm site whose hosts are the VMs of a vclust cluster on this machine."""

import io
import os
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.lab.cluster import LabError, guide_commands

from . import image
from .image import CHECKOUT, STORE

LOGIN, NODES = "login", ("a", "b")
HOSTS = (LOGIN, *NODES)
_JOB = "real-lab"
_TEMPLATE = """\
real-host:
  image: debian13
  kernel: {image}/kernel
  custom-args: [-initrd, {image}/initrd, -append, "{arguments}"]
  qemu-bin: {qemu}
  memory: 2560M
  warm: true
"""
_KERNEL_ARGUMENTS = (
    "root=/dev/vda quiet no_timer_check cryptomgr.notests mitigations=off init_on_alloc=0 audit=0"
)
# Where the wheel has each directory of the checkout.
_SHIPPED = {"vclust": ".", "schemas": "data/schemas", "etc": "data/etc", "spank": "data/spank"}
# Only what differs from the image is written, and so compiled.
_INSTALL = """
new=$(mktemp -d) package=$(echo /opt/vclust/lib/python3*/site-packages/vclust)
tar -xC $new --no-same-owner
rsync -r --checksum --delete --exclude=__pycache__ --chmod=D755,F644 $new/ $package
rm -r $new
/opt/vclust/bin/python -m compileall -q $package
"""
_FORGET_SITE = """
rm -f /usr/local/bin/vclust /etc/slurm/plugstack.conf.d/* /etc/vclust/batch.yaml
rm -f /etc/sudoers.d/vclust
"""
_SITE_FILES = "etc/vclust etc/slurm/plugstack.conf.d opt/vclust/lib/vclust"
_AWAIT_NODES = """
for _ in $(seq 200); do sinfo -hN -o %t | grep -qv '^idle$' || exit 0; sleep 1; done
sinfo; journalctl -n 30 -u slurmctld; exit 1
"""


class RealLab:
    """Boots the hosts, or borrows those of a lab that is open, and installs the checkout there."""

    def __init__(self):
        self._holder = None
        self.has_plugin = None
        self._configure(image.obtain())
        try:
            if subprocess.run(
                self.command("root", ["true"]), input=b"", capture_output=True
            ).returncode:
                self._boot()
            self.everywhere(_INSTALL, HOSTS, _checkout())
        except BaseException:
            self.close()
            raise

    def close(self):
        if self._holder:
            self._holder.communicate()

    def command(self, user, argv, host=LOGIN, options=()):
        """The argument list that runs `argv` there, as that user, in their home."""
        where = ["-J", _JOB, "-w", f"vm{HOSTS.index(host)}", "--user", user]
        return _vclust("run", *where, *options, "--", *argv)

    def as_root(self, script, host=LOGIN, feed=b""):
        argv = self.command("root", ["sh", "-ec", script], host)
        done = subprocess.run(argv, input=feed, capture_output=True, start_new_session=True)
        if done.returncode:
            said = (done.stdout + done.stderr).decode(errors="replace")
            raise LabError(f"on {host}: {script.strip()}\n{said}")
        return done.stdout

    def set_up_slurm(self, plugin):
        """Follow the admin guide, or without `plugin` only its first step, and start slurmd."""
        link, *steps = guide_commands()
        self.everywhere(_FORGET_SITE + link, HOSTS)
        if plugin:
            self.as_root("\n".join(["cd /etc/etcd", *steps]) + " --etcd-is-patched")
            self.everywhere("tar -xC /", NODES, self.as_root(f"tar -cC / {_SITE_FILES}"))
        self.everywhere("systemctl restart slurmd", NODES)
        self.as_root(_AWAIT_NODES)
        self.has_plugin = plugin

    def everywhere(self, script, hosts, feed=b""):
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda host: self.as_root(script, host, feed), hosts))

    def _configure(self, built):
        directory = STORE / "config/vclust"
        if not (directory / "templates.yaml").exists():
            directory.mkdir(parents=True, exist_ok=True)
            (directory / "batch.yaml").write_text("type: local\n")
            (directory / "config.yaml").write_text("nat: false\nwarm-cache-size: 3G\n")
            argv = _vclust("image", "import", built / "disk.qcow2", "debian13")
            subprocess.run(argv, stdout=subprocess.DEVNULL, check=True)
        qemu = Path(__file__).with_name("qemu.sh")
        template = _TEMPLATE.format(image=built, qemu=qemu, arguments=_KERNEL_ARGUMENTS)
        (directory / "templates.yaml").write_text(template)

    def _boot(self):
        """The cluster ends with the stdin of its command, and so also if this process is killed."""
        sys.stderr.write("lab: starting the hosts\n")
        argv = _vclust("alloc", "-J", _JOB, "--boot-timeout=1800", f"real-host:{len(HOSTS)}")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        argv += ["--", "sh", "-c", "echo ready; exec cat"]
        self._holder = subprocess.Popen(argv, start_new_session=True, **pipes)
        if self._holder.stdout.readline() != b"ready\n":
            raise LabError("the hosts did not start.")
        script, key = Path(__file__).with_name("host.sh").read_text(), os.urandom(64).hex()
        self.everywhere(f"key={key}\n{script}", HOSTS)
        self.everywhere("mount -t nfs4 login:/srv/home /home", HOSTS)


def _vclust(*arguments):
    """This machine's vclust, with a configuration and a state of the lab's own."""
    kinds = ("config", "cache", "state", "data")
    places = [f"XDG_{kind.upper()}_HOME={STORE / kind}" for kind in kinds]
    places += [f"VCLUST_LOCAL_DIR={STORE}/local", f"VCLUST_JOB_DIR={STORE}/jobs"]
    places += [f"VCLUST_IMAGE_DIR={STORE}/images"]
    return ["env", *places, Path(sys.prefix, "bin/vclust"), *arguments]


def _checkout():
    """A tar archive of the package, laid out as it is installed."""

    def if_source(member):
        return None if member.name.endswith("__pycache__") else member

    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for name, place in _SHIPPED.items():
            tar.add(CHECKOUT / name, place, filter=if_source)
    return archive.getvalue()
