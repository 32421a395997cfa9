import pytest

from tests.support import release
from tests.support.guests import offline


@pytest.fixture
def old(imaged):
    """Runs a script with the release's vclust, as the user who then goes on with today's."""
    release.install()
    offline(imaged)

    def run(script, **options):
        env = {"PATH": f"{release.BIN}:/usr/bin:/bin"}
        return imaged.sh(f"set -e\n{script}", env=env, **options)

    assert run("command -v vclust").out == f"{release.BIN}/vclust\n"
    return run
