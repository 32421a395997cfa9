"""virtiofsd, for a VM whose kernel or QEMU has no 9p."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from ...model.errors import UsageError, VclustError
from ...model.request import Mount
from ...system import sockets, spawn

# Root in a user namespace can make the daemon's sandbox, and a mount that is read-only.
_AS_ROOT = ("unshare", "--map-root-user", "--mount")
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


@cache
def find_virtiofsd() -> tuple[str, bool]:
    """Return its path, and whether it is the one in Rust. Raise UsageError if it cannot work."""
    try:
        path = spawn.find_program(None, ["virtiofsd", "/usr/lib/qemu/virtiofsd"], "", "")
    except UsageError:
        raise UsageError("this host has no virtiofsd") from None
    try:
        version = spawn.run([*_AS_ROOT, path, "--version"])
    except VclustError:
        raise UsageError("virtiofsd needs user namespaces, which this host denies you") from None
    return path, b"FUSE" not in version


def _read_only(share: str) -> list[str]:
    """The start of a command that sees the share read-only, with all that is mounted in it."""
    import psutil

    places = {mount.mountpoint for mount in psutil.disk_partitions(all=True)}
    inner = sorted(it for it in places if Path(share) in Path(it).parents)
    return ["sh", "-c", _READ_ONLY, share, *inner, "--"]


@contextmanager
def virtiofsd_command(directory: Path, mount: Mount) -> Iterator[tuple[list[str], int, int]]:
    """The command to start within the block, the descriptor that it inherits, and QEMU's."""
    try:
        program, is_rust = find_virtiofsd()
    except UsageError as error:
        raise UsageError(
            f"{mount.guest} needs virtiofs, and {error}.", "`vclust cp` copies files without it."
        ) from None
    source = "source=" + mount.host.replace("\\", "\\\\").replace(",", "\\,")
    options = ["--shared-dir", mount.host] if is_rust else ["-o", source, "--rlimit-nofile=0"]
    options += ["--log-level=error"] if is_rust else ["-o", "log_level=err"]
    guard = _read_only(mount.host) if mount.read_only else []
    with sockets.listen(directory / "virtiofs") as listener:
        end = sockets.connect(directory / "virtiofs")
        (directory / "virtiofs").unlink()
        assert end
        fd = listener.fileno()
        yield [*_AS_ROOT, *guard, program, f"--fd={fd}", *options], fd, end.detach()
