import pytest

from tests.support.containers import busybox_system, directory, entry, write_image
from tests.support.guests import offline

# With that memory, a service is a clone of tiny's warm image.
BASE = "x-base: &base {image: box, mem_limit: 256m}\n"


@pytest.fixture
def owner(vms):
    """A user with the image `box`. `compose(text)` writes the file shop/compose.yaml."""
    seed = [directory("seed", uid=1234, gid=2345), entry("seed/first", b"of the image\n", uid=7)]
    write_image(vms.home / "box", busybox_system(), seed, Env=["PATH=/bin", "A=image", "B=image"])
    offline(vms).sh("vclust image import ./box box")
    vms.compose = lambda text: vms.write("shop/compose.yaml", BASE + text)
    return vms
