"""The owner's account, and ssh. No key is put in a home, which may be the host's."""

import os
import pwd
import signal
from contextlib import suppress

from ..files import append, read, write, write_block
from ..programs import best_shell, run

VM_NAMES = " ".join(f"vm{digit}*" for digit in range(10)) + " !*.*"
_KEYS = "/run/vclust/ssh"
_HOST_KEY = "/etc/ssh/ssh_host_ed25519_key"


def add_user(name: str, uid: int, gid: int, home: str = "") -> None:
    """Add the owner's account. It gets a new home, unless it has that one of the host's."""
    if uid and f"\n{name}:" not in "\n" + read("/etc/passwd"):
        is_shared, home = bool(home), home or f"/home/{name}"
        append("/etc/passwd", f"{name}:x:{uid}:{gid}::{home}:{best_shell()}\n")
        groups = "\n" + read("/etc/group")
        if f":x:{gid}:" not in groups and f"\n{name}:" not in groups:
            append("/etc/group", f"{name}:x:{gid}:\n")
        if os.path.exists("/etc/shadow"):
            append("/etc/shadow", f"{name}:*:::::::\n")
        if not is_shared and not os.path.exists(home):
            has_logins = os.getpid() != 1 and os.path.isdir("/etc/skel")
            if has_logins and not run("cp", "-R", "/etc/skel", home):
                run("chown", "-R", f"{uid}:{gid}", home)
            with suppress(OSError):  # an image's /home may be anything
                os.makedirs(os.path.realpath(home), exist_ok=True)
                os.chown(home, uid, gid)


def adjust_user(name: str, shell: str, *groups: str) -> None:
    steps: list[tuple[str, ...]] = [("groupadd", "-f", group) for group in groups]
    if groups:
        steps.append(("usermod", "-aG", ",".join(groups), name))
    if shell:
        steps.append(("usermod", "-s", shell, name))
    for step in steps:
        if error_text := run(*step):
            raise OSError(f"cannot set up {name} as the user-data says: {error_text}")


def allow_sudo(name: str) -> None:
    os.makedirs("/etc/sudoers.d", 0o750, exist_ok=True)
    rule = f"#{pwd.getpwnam(name).pw_uid} ALL=(ALL:ALL) NOPASSWD: ALL\n"
    write("/etc/sudoers.d/vclust", rule, 0o440)


def set_up_ssh(name: str, keys: dict[str, str]) -> None:
    """Configure ssh and sshd, and install the cluster's keys if there are any."""
    os.makedirs(_KEYS, exist_ok=True)
    os.makedirs("/etc/ssh", exist_ok=True)
    where = f"AuthorizedKeysFile .ssh/authorized_keys .ssh/authorized_keys2 {_KEYS}/allowed-%u\n"
    server = read("/etc/ssh/sshd_config")
    if not server or "\nInclude /etc/ssh/sshd_config.d/" in "\n" + server:
        os.makedirs("/etc/ssh/sshd_config.d", exist_ok=True)
        write("/etc/ssh/sshd_config.d/90-vclust.conf", where)
    else:
        write_block("/etc/ssh/sshd_config", where, first=True)
    client = (
        f"Host {VM_NAMES}\n  IdentityFile {_KEYS}/id-%u\n  GlobalKnownHostsFile {_KEYS}/hosts\n"
    )
    if "\nInclude /etc/ssh/ssh_config.d/" in "\n" + read("/etc/ssh/ssh_config"):
        os.makedirs("/etc/ssh/ssh_config.d", exist_ok=True)
        write("/etc/ssh/ssh_config.d/90-vclust.conf", client)
    elif os.path.exists("/etc/ssh/ssh_config"):
        write_block("/etc/ssh/ssh_config", client)
    if not keys:
        return
    write(f"{_KEYS}/hosts", keys["known_hosts"])
    write(f"{_KEYS}/host", keys["host"], 0o600)
    write(f"{_KEYS}/host.pub", keys["host_public"])
    for account in ("root", name):
        uid = pwd.getpwnam(account).pw_uid
        write(f"{_KEYS}/allowed-{account}", keys["client_public"])
        write(identity := f"{_KEYS}/id-{pwd.getpwuid(uid).pw_name}", keys["client"], 0o600)
        os.chown(identity, uid, 0)
    keep_host_key()


def keep_host_key() -> None:
    """Make the cluster's host key the only one. Others may be an image's or a warm image's."""
    key = read(f"{_KEYS}/host")
    if not key or key == read(_HOST_KEY):
        return
    for name in os.listdir("/etc/ssh"):
        if name.startswith("ssh_host_"):
            os.unlink(f"/etc/ssh/{name}")
    write(_HOST_KEY, key, 0o600)
    write(f"{_HOST_KEY}.pub", read(f"{_KEYS}/host.pub"))
    with suppress(OSError, ValueError):
        pid = int(read("/run/sshd.pid"))
        if read(f"/proc/{pid}/comm") == "sshd\n":
            os.kill(pid, signal.SIGHUP)
