"""What importing, exporting, building and saving report of their progress."""

import json
import os
import re

import pytest

from tests.support.containers import entry, layer, small_system, write_image
from tests.support.guests import boot_sector_disk
from tests.support.terminal import Terminal

from .test_building import BUILD

MIB = 1 << 20
# `last()` gives the last measure of each piece of work since it was called before.
RECORDER = """
import json
from vclust.model.report import Reporter

class Recorder(Reporter):
    seen = {}
    def measure(self, measure):
        assert self.seen.get(measure.what, [0])[0] <= measure.done
        self.seen[measure.what] = measure.done, measure.total

def last():
    print(json.dumps(Recorder.seen))
    Recorder.seen.clear()
"""


def measures(user, code):
    return [*map(json.loads, user.python(RECORDER + code).splitlines())]


def test_each_kind_of_source_is_measured_by_its_own_bytes(user):
    files = [*small_system(), entry("data", os.urandom(3 * MIB))]
    (packed,) = write_image(user.home / "oci", files).layers
    user.write("root.tar", layer(files))
    user.write("disk", boot_sector_disk(os.urandom(2 * MIB - 512)))
    user.sh("""set -e; truncate -s 1G disk; tar -czf oci.tgz oci
        mkdir tree; tar -xf root.tar -C tree; ln tree/data tree/twin""")
    code = """
from vclust.client.images.store import ImageStore
store = ImageStore(Recorder())
for source in "disk oci oci.tgz root.tar tree".split():
    store.add(source, "x", ""), last()
store.export("x@1", "out.raw", "", False), last()
store.export("x@2", "bundle", "", False), last()
store.add("bundle", "x", ""), last()
"""
    disk, oci, tgz, tar, tree, raw, bundle, unbundled = measures(user, code)

    def whole(name):
        return [(user.home / name).stat().st_size] * 2

    stored = [it["bytes"] for it in user.json("vclust image show --json x")["revisions"]]
    assert disk == {"importing x": [2 * MIB] * 2, "storing x": [stored[0]] * 2}
    assert oci == {"unpacking x": [packed["size"]] * 2, "storing x": [stored[1]] * 2}
    assert tgz == oci | {"reading x": tgz["reading x"], "uncompressing x": whole("oci.tgz")}
    assert tar["unpacking x"] == whole("root.tar")
    assert tree["reading x"] == [sum(len(content) for _, content in files)] * 2
    assert raw == {"exporting x@1": [2 * MIB] * 2}
    assert bundle["checking x@2"] == bundle["writing x@2"]
    assert 3 * MIB < bundle["writing x@2"][0] <= whole("bundle")[0] == unbundled["importing x"][1]


def test_a_save_and_a_checkpoint_measure_what_they_have_written(owner):
    owner.sh("vclust image import app app")
    job = owner.detach("app")
    owner.sh("vclust run --user root -- busybox dd if=/dev/urandom of=/data bs=1M count=8")
    code = f"""
from vclust.client.checkpoints import Checkpoints, Machines
from vclust.client.jobs import Jobs
job = Jobs().select("{job}")
Machines(Jobs(), job, Recorder()).save(0, None), last()
Checkpoints(Jobs(), job, Recorder()).make("ck", False, lambda saved: None), last()
"""
    saved, checkpoint = measures(owner, code)
    first, second = (it["bytes"] for it in owner.json("vclust image show --json app")["revisions"])
    assert saved == {"saving": [second - first] * 2}  # its base is only linked
    written, total = checkpoint["saving"]
    assert total is None
    assert 8 * MIB < written < sum(it.stat().st_size for it in owner.home.glob("ck/files-*/*"))


@pytest.mark.slow
def test_a_build_counts_its_steps_below_their_output_unless_it_is_quiet(owner):
    owner.write("src/Dockerfile", "FROM app\nRUN echo one\nRUN echo two; sleep 6; echo three\n")
    owner.sh("vclust image import app app")
    with Terminal(owner, f"exec {BUILD} -t made src") as terminal:
        terminal.expect("] 1 of 2 steps, ", 200)
        terminal.expect("made@1\r\n", 200)
    shown = [re.sub(r"^\[.*?\] ", "", line) for line in terminal.screen()]
    steps = ["RUN echo one", "  one", "RUN echo two; sleep 6; echo three", "  two", "  three"]
    assert shown == [*steps, "made@1", ""]
    with Terminal(owner, f"exec {BUILD} -q --no-cache -t made src") as terminal:
        terminal.expect("made@2\r\n", 200)
    assert terminal.seen == "made@2\r\n"
    logged = owner.sh(f"{BUILD} --no-cache -t made src", timeout=280).err
    assert re.search(r"^vclust: building made: \d of 2 steps", logged, re.MULTILINE)
