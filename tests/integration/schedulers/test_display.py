"""`vm display` on a login node that two users share, for a VM on another host."""

import pytest

from tests.integration.ports.test_display import VIEWER

LOOK = """
try:
    viewer = Viewer({port})
    while not (colours := viewer.colours()):
        pass
    print(0 in colours)
except OSError as error:
    print(type(error).__name__)
"""


@pytest.mark.slow
def test_a_screen_serves_only_the_jobs_owner(plain):
    plain.write("templates.yaml", "shown: {inherits: tiny, remote-display: vnc}")
    plain.sh("mkdir -p .config/vclust/templates.d; mv templates.yaml $_/shown.yaml")
    plain.sh("vclust alloc -d -N2 shown:2")
    process = plain.start("vclust vm display vm1")
    assert process.stdout.readline() == "vnc://localhost:5901\n"
    look = VIEWER + LOOK.format(port=5901)
    assert plain.python(look) == "True"
    assert plain.python(look, user="bob") == "ConnectionResetError"
    plain.sh("vclust cancel; rm .config/vclust/templates.d/shown.yaml")
    assert "has turned away the user bob" in plain.finish(process).stderr
