"""A VM's host name, and the names of all the cluster's VMs in its /etc/hosts."""

import _socket
import os

from ..files import read, write, write_block

BLANK_NAME = "vm"  # of a VM that is booted to be cloned
_KEPT = "/run/vclust/hosts"
_TEMPLATES = "/etc/cloud/templates"


def set_names(own: str, hosts: str, has_cloud_init: bool) -> None:
    """Set the host name, and put the lines `hosts` in /etc/hosts."""
    _socket.sethostname(own)
    write("/etc/hostname", f"{own}\n")
    write_block("/etc/hosts", hosts, first=True)
    if has_cloud_init:
        write(_KEPT, f"{own}\n{hosts}")
        _add_to_templates(hosts)


def restore_names() -> None:
    """Put the names back after cloud-init, which may have replaced them or added one."""
    own, _, hosts = read(_KEPT).partition("\n")
    present = os.uname().nodename
    if present == BLANK_NAME:  # a clone's seed has that name
        _socket.sethostname(own)
        write("/etc/hostname", f"{own}\n")
    elif present not in hosts.split():
        rows = (row + f" {present}" if own in row.split() else row for row in hosts.splitlines())
        hosts = "".join(f"{row}\n" for row in rows)
    write_block("/etc/hosts", hosts, first=True)


def _add_to_templates(hosts: str) -> None:
    """Add the names to the templates from which `manage_etc_hosts` makes /etc/hosts."""
    for name in os.listdir(_TEMPLATES) if os.path.isdir(_TEMPLATES) else ():
        if name.startswith("hosts.") and name.endswith(".tmpl"):
            path = f"{_TEMPLATES}/{name}"
            write(path, "".join(map(_off_loopback, read(path).splitlines(keepends=True))))
            write_block(path, hosts, first=True, after="## template:")


def _off_loopback(line: str) -> str:
    """Comment out a line that puts the VM's name on loopback, where no other VM reaches it."""
    return f"# {line}" if line.startswith(("127.", "::1")) and "{{" in line else line
