import pytest

from tests.support import rhel_qemu
from tests.support.guests import bare

__all__ = ["bare"]


@pytest.fixture(autouse=True)
def qemu(user):
    return rhel_qemu.install(user)
