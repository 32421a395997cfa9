"""A host with an IOMMU, PCI devices, KVM and vhost-net: a hostfs guest of this machine's."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.lab import software
from tests.support.lab.cluster import USERS, LabError

DISKS = ("0000:01:00.0", "0000:02:00.0")  # NVMe, each alone in its IOMMU group
PAIR = ("0000:00:10.0", "0000:00:10.1")  # QEMU's `edu`, which has no driver, twice in one group
CROWDED, NEIGHBOUR = "0000:00:11.0", "0000:00:11.1"  # an `edu`, and an NVMe disk in its group
LENT = "vfio-pci vfio-pci {}:600"  # a device's state, with the user who has it
READ_DISK = "modprobe nvme; until [ -b /dev/nvme0n1 ]; do sleep 0.1; done; head -n1 /dev/nvme0n1"
_HERE = Path(__file__).parent
_PATH = "/opt/vclust/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_DEVICES = [
    "intel-iommu,intremap=on,caching-mode=on",
    *(f"pcie-root-port,id=port{n},chassis={n + 1},addr={0x14 + n:#x}" for n in (0, 1)),
    *(f"nvme,bus=port{n},drive=nvme{n},serial=disk{n}" for n in (0, 1)),
    *(f"edu,addr={place},multifunction=on" for place in ("10.0", "10.1", "11.0")),
    "nvme,addr=11.1,drive=nvme2,serial=disk2",
]


class IommuHost:
    def __init__(self, directory):
        software.prepare()
        self._directory = directory
        self._configure()
        argv = self._vclust("alloc", "iommu-host", "--append=intel_iommu=on", "--boot-timeout=600")
        argv += ["--", "sh", "-c", "echo ready; exec cat"]  # so it ends if this process is killed
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._holder = subprocess.Popen(argv, cwd=directory / "shared", **pipes)
        try:
            if self._holder.stdout.readline() != b"ready\n":
                raise LabError("the host did not start.")
            self.script("host.sh", directory / "shared")
        except BaseException:
            self.close()
            raise

    def close(self):
        self._holder.communicate()

    def command(self, user, script):
        """With a user's usual limit on locked memory."""
        uid, home = USERS[user], "/" if user == "root" else f"/run/home/{user}"
        return self._vclust(
            *("run", "--", "prlimit", "--memlock=8388608"),
            *("setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"),
            *("env", "-i", "-C", home, f"HOME=/run/home/{user}", f"PATH={_PATH}"),
            *("sh", "-ec", script),
        )

    def sh(self, user, script, status=0, feed=""):
        argv = self.command(user, script)
        done = subprocess.run(argv, input=feed, capture_output=True, text=True, cwd="/")
        assert status in (None, done.returncode), f"{script}\n{done.stdout}\n{done.stderr}"
        assert "internal error" not in done.stdout + done.stderr, done.stdout + done.stderr
        return done

    def out(self, user, script):
        return self.sh(user, script).stdout.strip()

    def start(self, user, script):
        """Return once the script has printed `ready`. It is to end with its stdin."""
        return self.start_together([(user, script)])[0]

    def start_together(self, scripts):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        processes = [subprocess.Popen(self.command(*it), cwd="/", **pipes) for it in scripts]
        for process in processes:
            process.said = []  # its lines before `ready`
            while (line := process.stdout.readline()) != "ready\n":
                assert line, f"{process.args[-1]} has ended: {process.said}"
                process.said.append(line.strip())
        return processes

    def script(self, name, *arguments):
        words = " ".join(map(str, arguments))
        self.sh(
            "root", f"cat >/run/{name}; sh /run/{name} {words}", feed=(_HERE / name).read_text()
        )

    def list_devices(self, others=(), **sets):
        """Write resources.yaml, with a set for each keyword and its kinds of device."""
        text = json.dumps(dict(others) | {name: {"devices": it} for name, it in sets.items()})
        self.sh("root", "umask 022; cat >/etc/vclust/resources.yaml", feed=text)

    def state(self):
        """Each device's driver and driver_override, and the owner of each group that VFIO has."""
        script = f"""
        for it in {" ".join((*DISKS, *PAIR, CROWDED, NEIGHBOUR))}; do
            cd -P /sys/bus/pci/devices/$it
            driver=$(readlink driver || :) group=$(readlink iommu_group)
            owner=$(stat -c %U:%a /dev/vfio/${{group##*/}} 2>/dev/null || :)
            echo $it ${{driver##*/}} $(grep -v null driver_override) $owner
        done"""
        rows = (row.partition(" ") for row in self.out("root", script).splitlines())
        return {address: rest for address, _, rest in rows}

    def node_of(self, address):
        group = self.out("root", f"readlink /sys/bus/pci/devices/{address}/iommu_group")
        return f"/dev/vfio/{Path(group).name}"

    def await_returns(self):
        """Wait until no device is lent. Asking from outside would slow the guest too much."""
        wait = 'while set -- /run/vclust/pci/*; [ -e "$1" ]; do sleep 1; done'
        self.sh("root", f"timeout 300 sh -c '{wait}'")

    def disk(self, index):
        """The file behind one of the NVMe disks."""
        return self._directory / f"disk{index}"

    def _configure(self):
        (shared := self._directory / "shared").mkdir()
        for name in ("hold_device.py", "crash_lender.py"):
            shutil.copy(_HERE / name, shared)
        for name, source in (("vclust", software.INSTALLATION), ("cache", software.CACHE)):
            unused = [f"--exclude={it}" for it in ("pip", "_pytest", "pygments", "setuptools")]
            subprocess.run(
                ["tar", "-cf", shared / f"{name}.tar", *unused, "-C", source, "."], check=True
            )
        arguments = [word for device in _DEVICES for word in ("-device", device)]
        for index in range(3):
            self.disk(index).write_bytes(f"this is disk {index}\n".encode().ljust(1 << 20, b"\0"))
            arguments += ["-drive", f"if=none,id=nvme{index},format=raw,file={self.disk(index)}"]
        qemu = _HERE.parent / "real/qemu.sh"
        template = {"inherits": "hostfs", "memory": "4G", "warm": False, "nat": False}
        template |= {"custom-args": arguments, "qemu-bin": str(qemu)}
        (config := self._directory / "config/vclust").mkdir(parents=True)
        (config / "templates.yaml").write_text(json.dumps({"iommu-host": template}))
        (config / "batch.yaml").write_text("type: local\n")
        (config / "config.yaml").write_text("etcd-idle-time: 0.5\n")

    def _vclust(self, *arguments):
        """This machine's vclust, with a configuration and a state of its own."""
        places = [
            f"XDG_{it.upper()}_HOME={self._directory / it}" for it in ("config", "state", "data")
        ]
        places += [f"XDG_CACHE_HOME={software.CACHE}", f"VCLUST_LOCAL_DIR={self._directory}/local"]
        return ["env", *places, Path(sys.prefix, "bin/vclust"), *arguments]
