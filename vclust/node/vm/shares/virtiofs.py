"""The command that serves one share through virtiofs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ....guest.setup.mounts import SYSTEM_TAG
from ....model.request import Mount
from ....system import sockets
from ....vm.virtiofsd import Virtiofsd
from .seccomp import Policy

# Arguments: the share, each mount beneath it, `--`, and the command. A mount that is covered by
# another, or out of this user's reach, is out of the guest's too.
_READ_ONLY = """
mount --rbind "$0" "$0" && mount -o remount,bind,ro "$0" || exit
while [ "$1" != -- ]; do
    ! mountpoint -q "$1" || mount -o remount,bind,ro "$1" || exit
    shift
done
shift
exec "$@"
"""


def policy_for(daemon: Virtiofsd, mount: Mount) -> Policy:
    return Policy(is_virtiofsd=True, checks_names=not daemon.unshare and mount.host != "/")


def virtiofsd_command(daemon: Virtiofsd, mount: Mount, fd: int) -> list[str]:
    """The daemon's arguments. `fd` is the socket on which it is to listen."""
    cache = "always" if mount.tag == SYSTEM_TAG else "auto"
    argv = [daemon.path, f"--fd={fd}"]
    if not daemon.is_rust:
        source = mount.host.replace("\\", "\\\\").replace(",", "\\,")
        argv += ["-o", f"source={source},cache={cache},log_level=err", "--rlimit-nofile=0"]
        return [*daemon.unshare, *_read_only(mount), *argv]
    argv += [f"--shared-dir={mount.host}", f"--cache={cache}", "--log-level=error"]
    argv += ["--inode-file-handles=never"]  # which only root can open
    # No name leads out of the host's root. In a sandbox, root's files would seem to be nobody's.
    if not daemon.unshare or mount.host == "/":
        argv += ["--sandbox=none"]
    wanted = {
        # Without it, one file that has been deleted would keep a checkpoint from being restored.
        "--migration-on-error=guest-error": True,
        "--no-announce-submounts": mount.tag == SYSTEM_TAG,  # an overlay cannot cross those
        "--readonly": mount.read_only,
    }
    argv += (it for it in wanted if wanted[it] and it.partition("=")[0] in daemon.options)
    if mount.read_only and "--readonly" not in argv:
        return [*daemon.unshare, *_read_only(mount), *argv]
    return argv


def _read_only(mount: Mount) -> list[str]:
    """The start of a command that sees a read-only share so, with all that is mounted in it."""
    import psutil

    if not mount.read_only:
        return []
    places = {it.mountpoint for it in psutil.disk_partitions(all=True)}
    inner = sorted(it for it in places if Path(mount.host) in Path(it).parents)
    return ["sh", "-c", _READ_ONLY, mount.host, *inner, "--"]


@contextmanager
def connection(directory: Path) -> Iterator[tuple[int, int]]:
    """A listening socket for the daemon to inherit within the block, and QEMU's end."""
    with sockets.listen(directory / "virtiofs") as listener:
        end = sockets.connect(directory / "virtiofs")
        (directory / "virtiofs").unlink()
        assert end
        yield listener.fileno(), end.detach()
