import pytest

from tests.support import image_registry
from tests.support.containers import busybox_system, host_program, symlink, write_image
from tests.support.guests import offline


@pytest.fixture
def owner(vms):
    """A VM with two CPUs can take over a minute to boot beside all other tests."""
    return offline(vms, "boot-timeout: 200\n")


@pytest.fixture
def hub(owner, tmp_path):
    """A mirror of Docker Hub on the loopback, with small stand-ins. No other way leads out."""
    python = [*host_program("/usr/bin/python3"), symlink("bin/python", "/usr/bin/python3")]
    with image_registry.running(tmp_path / "registry") as registry:
        for name, more in (("busybox:latest", []), ("python:3.12", python)):
            layout = tmp_path / name.partition(":")[0]
            write_image(layout, [*busybox_system(), *more], Env=["PATH=/bin"])
            registry.push(f"oci:{layout}", f"library/{name}")
        registry.mirror_docker_hub(owner)
        yield
