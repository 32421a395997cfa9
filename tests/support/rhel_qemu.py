"""This machine's QEMU, without what RHEL 9 leaves out of its qemu-kvm.

A copy of this file runs in the place of QEMU. It hides what RHEL lacks from QEMU's help,
refuses it on the command line, and otherwise becomes the real program. The lists follow
x86_64-rh-devices.mak and the spec file of RHEL 9.3's package.
"""

import json
import os
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

QEMU = "qemu-system-x86_64"
# Those of qemu-kvm-core. Virtio's displays, and USB pass-through, are in packages of their own.
DEVICES = re.compile(
    r"""
    virtio-(balloon|blk|net|rng|scsi|serial|mem|iommu|keyboard|mouse|tablet|input-host)
        (-pci(-(non-)?transitional)?|-device)?
    | virtserialport | virtconsole | vhost-user-(blk|fs|vsock)-(pci|device) | vhost-vsock-pci
    | e1000 | e1000e | rtl8139 | VGA | secondary-vga | cirrus-vga | bochs-display | ramfb
    | (ich9-)?ahci | piix3-ide | ide-(hd|cd) | scsi-(hd|cd|block|generic) | isa-fdc | floppy
    | (ich9-)?intel-hda | hda-(duplex|micro|output) | (isa|pci)-serial | isa-debug(con|-exit)
    | pci-bridge | pcie-root-port | pxb(-pcie)? | i82801b11-bridge | ioh3420 | x3130-upstream
    | xio3130-downstream | (qemu|nec-usb)-xhci | (ich9-)?usb-ehci\d? | (piix[34]|ich9)-usb-uhci\d?
    | usb-(hub|kbd|mouse|tablet|storage|bot|ccid) | vfio-pci | intel-iommu | pc-dimm | nvdimm
    | i6300esb | ib700 | pvpanic | vmgenid | vmcoreinfo | edu | pci?-testdev | tpm-(crb|tis)
    """,
    re.VERBOSE,
)
BLOCK_DRIVERS = {
    *("qcow2", "raw", "file", "host_device", "nbd", "iscsi", "rbd", "blkdebug", "luks", "null-co"),
    *("nvme", "copy-on-read", "throttle", "compress", "vdi", "vmdk", "vhdx", "vpc", "https"),
}
LACKING_NETDEVS = {"vde", "l2tpv3", "netmap"}
RHEL_MACHINES = {"pc-q35-rhel9.2.0": "q35", "pc-i440fx-rhel7.6.0": "pc"}


def install(user):
    """Have the user's VMs run under it. vclust then looks for firmware in ~/usr/share first."""
    program = f"#!{sys.executable} -IS\n{Path(__file__).read_text()}"
    user.env["VCLUST_QEMU"] = str(user.write("usr/libexec/qemu-kvm", program, 0o755))
    return user.env["VCLUST_QEMU"]


def ask(*arguments):
    return subprocess.check_output([QEMU, *arguments], text=True).splitlines()


def machines():
    """RHEL has none of upstream's versions. The two that the monitor reports must stay, though."""
    aliases = re.findall(r"^(q35|pc) .*alias of (\S+)\)", "\n".join(ask("-machine", "help")), re.M)
    return {"none", *RHEL_MACHINES, *(name for pair in aliases for name in pair)}


def help_text(option):
    if option in ("-machine", "-M"):
        return ["Supported machines are:", *(f"{it:20} PC" for it in sorted(machines()))]
    rows = ask(option, "help")
    if option == "-device":
        return [it for it in rows if '"' not in it or DEVICES.fullmatch(it.split('"')[1])]
    return [it for it in rows if option != "-netdev" or it not in LACKING_NETDEVS]


def refusal(option, value):
    kind = value.partition(",")[0]
    if option in ("-fsdev", "-virtfs"):
        return "There is no option group 'fsdev'"
    if option == "-device" and not DEVICES.fullmatch(kind):
        return f"'{kind}' is not a valid device model name"
    if option in ("-machine", "-M") and kind not in machines():
        return "unsupported machine type"
    if option == "-netdev" and kind in LACKING_NETDEVS:
        return f"network backend '{kind}' is not compiled into this binary"
    if option == "-blockdev" and value.startswith("{"):
        node = json.loads(value)
        for driver in {node["driver"], node.get("file", node)["driver"]} - BLOCK_DRIVERS:
            return f"Driver '{driver}' is not whitelisted"
    return ""


def main(arguments):
    if arguments[1:] == ["help"]:
        sys.stdout.write("".join(f"{row}\n" for row in help_text(arguments[0])))
        return
    for index, (option, value) in enumerate(pairwise(list(arguments))):
        if cause := refusal(option, value):
            sys.exit(f"qemu-kvm: {option} {value}: {cause}")
        if option in ("-machine", "-M"):  # none of RHEL's has an HPET
            kind, *properties = value.split(",")
            arguments[index + 1] = ",".join(
                [RHEL_MACHINES.get(kind, kind), *properties, "hpet=off"]
            )
    os.execvp(QEMU, [QEMU, *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
