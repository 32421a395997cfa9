"""Records on NFS, which one host replaces while another reads them."""

import subprocess

STORED = """
import pathlib
from vclust.system.records import Stored
record = Stored(pathlib.Path("/mnt/alice/job.json"), "count", int)
"""
# The first read pauses once it has opened the file. The error that follows is NFS's own.
READ = """
read_bytes = pathlib.Path.read_bytes
def slowly(path):
    pathlib.Path.read_bytes = read_bytes
    with path.open("rb") as file:
        input("opened\\n")
        try:
            return file.read()
        except OSError as error:
            print(error.strerror)
            raise
pathlib.Path.read_bytes = slowly
print(record.read())
"""


def test_a_record_that_goes_stale_is_read_again(hosts):
    """With version 3, where the server does not know that the reader has the old file open."""
    hosts.everywhere("mount -t nfs -o vers=3,nolock login:/srv/home /mnt", "ab")
    try:
        hosts.python(f"{STORED}record.write(1)", host="a")
        argv = hosts.command("alice", ["/opt/vclust/bin/python", "-c", STORED + READ], "b")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(argv, text=True, **pipes) as reader:
            assert reader.stdout.readline() == "opened\n"
            hosts.python(f"{STORED}record.write(2)", host="a")
            hosts.as_root("sync; exportfs -f")  # or the server would keep the old file for a moment
            assert reader.communicate("\n")[0] == "Stale file handle\n2\n"
    finally:
        hosts.everywhere("umount /mnt", "ab")
