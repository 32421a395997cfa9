import pytest

from tests.system.guests.conftest import offline

from . import image


@pytest.fixture
def owner(user):
    """An ordinary user with the image `debian`, whose guests have no way out."""
    offline(user).sh(f"vclust image import {image.obtain()} debian")
    return user
