import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from vclust.system.spawn import adopt_orphans

from .accounts import make_account
from .user import User


@contextmanager
def checked(user):
    """Fail if a process, socket, directory or key is left behind."""
    try:
        yield user
        found = user.leftovers()
        assert not found, f"left behind: {found}"
    finally:
        user.kill_everything()


@pytest.fixture(scope="session")
def base():
    adopt_orphans()  # so that no daemon escapes the check
    directory = Path(tempfile.mkdtemp(prefix="vclust-test-", dir="/tmp"))
    directory.chmod(0o755)
    yield directory
    shutil.rmtree(directory)


@pytest.fixture(scope="session")
def account(base):
    return make_account(base)


@pytest.fixture(scope="session")
def first_use(base, account):
    """A user who has made the image and a warm image from nothing. Other tests share both."""
    with checked(User(account, base / "first", base / "first/cache")) as user:
        user.first_run = user.sh("vclust run --new tiny -- uname -s", timeout=280)
    return user


@pytest.fixture
def user(base, account):
    root = Path(tempfile.mkdtemp(dir=base))
    root.chmod(0o755)
    with checked(User(account, root / "u", root / "u/cache")) as user:
        yield user
    shutil.rmtree(root)


@pytest.fixture
def imaged(first_use, user):
    """With the image, and no warm image yet."""
    user.env["XDG_CACHE_HOME"] = first_use.env["XDG_CACHE_HOME"]
    for notice in first_use.home.rglob("emulation-*"):
        user.write(notice.relative_to(first_use.home), "")
    return user


@pytest.fixture
def vms(first_use, imaged):
    """With the image and its warm image."""
    (imaged.local / "warm").symlink_to(first_use.local / "warm")
    return imaged


@pytest.fixture(params=["host", "tiny"])
def one(request):
    """Inside a cluster of one rank, of each kind."""
    user = request.getfixturevalue("vms" if request.param == "tiny" else "user")
    user.configure("grace-period: 4\n")
    user.template = request.param
    job = user.env["VCLUST_JOB_ID"] = user.detach(request.param)
    yield user
    user.sh(f"vclust cancel {job}")
