"""Numbered records that a guest writes to its stores, and announces once they are synced."""

import re

_SIZE = 512
_WRITER = """
for it in /sys/block/*; do ! grep -qs drive0 $it/serial || drive=/dev/${{it##*/}}; done
mount=/d/ledger-$VCLUST_RANK disk=/data/ledger-{tag} n=0
case "{writes}" in *mount*) command exec 3>>$mount; esac
write() {{
    printf '%-511s\\n' "{tag} $VCLUST_RANK $n" |
        dd of=$2 bs=512 seek=$n conv=notrunc,fsync 2>/dev/null && echo "synced $1 $VCLUST_RANK $n"
}}
while [ $n -lt 2000 ]; do {writes}; n=$((n + 1)); sleep 0.5; done
"""


def writer(tag, stores):
    """A script for each VM. It keeps a file of the mount open, as a program would."""
    writes = "; ".join(f"write {store} ${store}" for store in stores)
    return _WRITER.format(tag=tag, writes=writes)


def announced(output):
    """The store, the rank and the number of each record."""
    found = re.findall(r"synced (mount|drive|disk) (\d+) (\d+)\n", output + "\n")
    return [(store, int(rank), int(number)) for store, rank, number in found]


def record(tag, rank, number):
    return f"{tag} {rank} {number}".ljust(_SIZE - 1) + "\n"


def is_kept(directory, tag, store, rank, number):
    path = directory / (f"mount/ledger-{rank}" if store == "mount" else f"drive-{rank}")
    data = path.read_bytes() if path.exists() else b""
    return data[number * _SIZE :][:_SIZE] == record(tag, rank, number).encode()
