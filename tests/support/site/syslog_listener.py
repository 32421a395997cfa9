"""Hear what a command in a lab says to syslog."""

import shlex

# With a /dev of its own, so that the machine's log gets nothing.
_LISTEN = """
mkdir /run/dev; cp -a /dev/null /dev/zero /dev/urandom /dev/tty /run/dev; mount -o remount,dev /run
mount --bind /run/dev /dev
/usr/bin/python3 -c '
import os, socket, subprocess, sys
log = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
log.bind("/dev/log")
os.chmod("/dev/log", 0o666)
subprocess.Popen(["sh", "-c", sys.argv[1] + "; logger -d -u /dev/log the end"], stdout=2)
while not (line := log.recv(9999)).endswith(b"the end"):
    print(line.decode())
' "$0"
umount /dev; rm -r /run/dev
"""


def listening(script):
    """A script for root that runs `script` and prints each line that it logs."""
    return f"cd /; unshare -m sh -c {shlex.quote(_LISTEN)} {shlex.quote(script)}"
