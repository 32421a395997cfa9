"""A VM's devices are where release 0.1.0 let QEMU put them, or its checkpoints would not load."""

import json
import random
import re
import socket
import subprocess
from contextlib import ExitStack

import pytest
from msgspec.structs import replace

from tests.support import release
from vclust.system import codec
from vclust.vm import devices
from vclust.vm.layout import laid_out
from vclust.vm.migration import FlatSavedVm
from vclust.vm.qemu.binary import Qemu
from vclust.vm.qemu.command_line import command_line, with_control

QEMU = Qemu("qemu-system-x86_64", "", "q35", "tcg", True, False)
# For each case, the VM as the release stores it in a checkpoint, and its command line.
_RELEASE = """
import json, sys
from vclust.model.request import Mount
from vclust.vm.command_line import Attachments, Hardware, Sockets, command_line
from vclust.vm.design import Design, Drive, SavedVm
from vclust.vm.qemu import Qemu

found = []
for fields, cards, nat, can_share, fds in json.load(sys.stdin):
    fields["mounts"] = [Mount(*it) for it in fields["mounts"]]
    fields["drives"] = [Drive(*it) for it in fields.get("drives", ())]
    design, qemu = Design("t", **fields), Qemu(sys.argv[1], "", "q35", "tcg", can_share, False)
    hardware = Hardware(qemu, design, 1, 32, cards, nat)
    shares = hardware.shares(design.mounts, ".")
    ends = Attachments(shares, 3, layers=design.layers, overlay="overlay", seed="blank")
    saved = SavedVm(design, "", "blank", 1, 32, cards, nat, "tcg", 3, "", True, [])
    found.append([saved.to_json(), command_line(hardware, "vm", Sockets(*fds), ends)])
json.dump(found, sys.stdout)
"""
_CUSTOM_ARGS = (
    [],
    ["-device", "virtio-balloon-pci", "-device", "pci-testdev"],
    ["-device", "pci-testdev,addr=0x1c", "-device", "i6300esb"],
    ["-drive", "if=virtio,format=raw,file=null-co://"],
    ["-device", "pci-bridge,chassis_nr=1,id=b", "-device", "pci-testdev,bus=b,addr=1"],
    ["-device", "virtio-scsi-pci", "-drive", "if=none,id=d", "-device", "scsi-cd,drive=d"],
    ["-vga", "std", "-global", "VGA.romfile="],
    ["-nic", "hubport,hubid=9,model=e1000", "-global", "e1000.romfile="],
    ["-usb"],
)
CASES = 2 * len(_CUSTOM_ARGS)


def case(number, fds):
    pick = random.Random(number).choice
    tags = pick([[], [""], ["home"], ["home", "", "data"], [""] * 5])
    fields = {
        "kernel": "blank",
        "initramfs": "blank",
        "mounts": [[".", f"/{n}", pick([True, False]), tag] for n, tag in enumerate(tags)],
        "machine_type": pick(["", "pc", "pc-q35-6.0", "pc-i440fx-6.0", "q35,usb=on"]),
        "custom_args": _CUSTOM_ARGS[number % len(_CUSTOM_ARGS)],
    }
    if number % 4:
        fields |= {
            "kernel": "",
            "initramfs": "",
            "layers": ["layer"] * pick([1, 2]),
            "runtime": "blank",
            "cloud_init": pick([True, True, False]),
            "drives": [[f"drive{n}", "writeback", "no", "raw"] for n in range(pick([0, 1, 2]))],
            "disk_model": ["virtio", "virtio-scsi", "ide"][number % 4 - 1],
            "nic_model": pick(["virtio-net", "e1000"]),
        }
    nat = pick(["closed", "user"]) if "layers" in fields else ""
    return fields, pick([1, 1, 2, 3]), nat, bool(tags) or pick([True, False]), fds


def backend(device, agent, network):
    match device:
        case devices.Card(network=number):
            return f"hubport,hubid={number}" if number else f"socket,fd={network}"
        case devices.Drive(path=path):
            return path
    paths = {devices.RootDisk: "overlay", devices.CloudInitDisk: "blank", devices.Share: "."}
    return paths.get(type(device), str(agent))


def device_tree(argv, fds, directory):
    """Every device with its address and all its properties. The guest never runs."""
    kept = [word for word in argv if word not in ("-kernel", "-initrd", "blank")]
    if "-append" in kept:
        del kept[kept.index("-append") : kept.index("-append") + 2]
    ask = {"input": "info qtree\nquit\n", "capture_output": True, "text": True, "timeout": 60}
    run = subprocess.run([*kept, "-monitor", "stdio"], pass_fds=fds, cwd=directory, **ask)
    assert "virtserialport" in run.stdout, (argv, run.stderr)
    tree = re.sub(r"#(net|block)\d+", "", run.stdout)  # names that QEMU has made up
    # QEMU lists the devices of a bus in the order of their making.
    return sorted(map(str.strip, re.split(r"\n {6}dev: |\n(?= {0,4}\S)", tree)))


@pytest.fixture
def fds():
    with ExitStack() as held:
        pairs = [list(map(held.enter_context, socket.socketpair())) for _ in range(4)]
        yield [pair[0].fileno() for pair in pairs]


def test_each_device_has_the_address_and_the_properties_that_it_had(tmp_path, fds):
    release.install()
    for name in ("blank", "drive0", "drive1"):
        (tmp_path / name).write_bytes(bytes(4096))
    for name in ("layer", "overlay"):
        subprocess.run(["qemu-img", "create", "-qf", "qcow2", tmp_path / name, "1M"], check=True)
    cases, fixed = [case(number, fds) for number in range(CASES)], 0
    ask = [release.BIN / "python", "-I", "-c", _RELEASE, QEMU.path]
    answers = json.loads(subprocess.check_output(ask, input=json.dumps(cases).encode()))
    for (*_, can_share, _), (stored, old) in zip(cases, answers, strict=True):
        qemu = replace(QEMU, can_share=can_share)
        spec = laid_out(codec.convert(stored, FlatSavedVm).migrated().spec, qemu, 0, is_new=False)
        if spec.devices[0].slot:  # then the order of the arguments no longer matters
            disks = [it for it in spec.devices if not it.takes_slot]
            others = [it for it in spec.devices if it.takes_slot]
            spec, fixed = replace(spec, devices=(*reversed(others), *disks)), fixed + 1
        backends = [backend(device, *fds[2:]) for device in spec.devices]
        new = with_control(command_line(qemu, spec, "vm", backends), *fds[:2])
        assert device_tree(new, fds, tmp_path) == device_tree(old, fds, tmp_path), new
    assert fixed >= CASES // 3
