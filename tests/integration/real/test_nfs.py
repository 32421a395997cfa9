"""Records on NFS, which one host replaces while another reads them."""

from concurrent.futures import ThreadPoolExecutor

STORED = """
import errno, os, pathlib
from vclust.system.records import Stored
directory = pathlib.Path("/mnt/alice/race")
record = Stored(directory / "job.json", "count", int)
"""
WRITE = """
for count in range(1, 100_000):
    record.write(count)
    if "enough" in os.listdir(directory):
        break
"""
# It only counts the errors that NFS gives.
READ = """
read_bytes, stale = pathlib.Path.read_bytes, []
def counted(path):
    try:
        return read_bytes(path)
    except OSError as error:
        stale.extend([error] * (error.errno == errno.ESTALE))
        raise
pathlib.Path.read_bytes = counted
try:
    for _ in range(200_000):
        assert record.read() is not None
        if len(stale) >= 10:
            break
finally:
    (directory / "enough").touch()
print(len(stale))
"""


def test_a_record_that_goes_stale_is_read_again(hosts):
    """With version 3, where the server does not know that the reader has the old file open."""
    hosts.everywhere("mount -t nfs -o vers=3,nolock login:/srv/home /mnt", "ab")
    try:
        hosts.sh("rm -rf race; mkdir race")
        hosts.python(f"{STORED}record.write(0)", host="a")
        with ThreadPoolExecutor() as pool:
            writer = pool.submit(hosts.python, STORED + WRITE, host="a")
            assert int(hosts.python(STORED + READ, host="b")) >= 10
            writer.result()
    finally:
        hosts.everywhere("umount /mnt", "ab")
