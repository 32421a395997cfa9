import subprocess
import sys

_PROGRAM = """
import gc
from vclust.system.garbage import put_off_collection

def collections_during(count):
    before = sum(it["collections"] for it in gc.get_stats())
    kept.extend([] for _ in range(count))
    return sum(it["collections"] for it in gc.get_stats()) - before

kept, usual = [], gc.get_threshold()
put_off_collection()
print(collections_during(50_000), collections_during(100_000) > 5, gc.get_threshold() == usual)
"""


def test_only_the_first_collection_is_put_off():
    assert subprocess.check_output([sys.executable, "-c", _PROGRAM]) == b"0 True True\n"
