import pytest

from tests.support.containers import directory, entry, small_system, write_image
from tests.support.guests import offline

SETTINGS = {
    "Env": ["PATH=/bin", "GREETING=two words"],
    "Entrypoint": ["echo", "entry"],
    "Cmd": ["and $cmd"],
    "WorkingDir": "/made/here",
    "User": "app",
}


@pytest.fixture
def owner(vms):
    """A user with tiny warm, and the OCI layout `app` in their home."""
    upper = [directory("home/app", uid=1234, gid=2345), entry("version", b"1\n")]
    write_image(vms.home / "app", small_system(), upper, **SETTINGS)
    return offline(vms)
