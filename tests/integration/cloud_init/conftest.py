import pytest

from tests.support import debian_image
from tests.support.guests import offline


@pytest.fixture
def owner(user):
    """An ordinary user with the image `debian`, whose guests have no way out."""
    offline(user).sh(f"vclust image import {debian_image.obtain()} debian")
    return user
