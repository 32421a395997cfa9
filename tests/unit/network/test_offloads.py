"""The taps that a saved card with offloads gets on the user-space network."""

import psutil
import pytest

from vclust.model.errors import VclustError
from vclust.network import offloads


def test_a_maker_of_taps_that_hangs_is_killed_at_its_deadline(tmp_path, monkeypatch):
    (tmp_path / "unshare").write_text("#!/bin/sh\nexec /bin/sleep 600\n")
    (tmp_path / "unshare").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(offloads, "_ADAPTER_SECONDS", 0.1)
    earlier = set(psutil.Process().children())
    with pytest.raises(VclustError, match="a tap in a namespace did not finish"):
        offloads.open_adapter()
    assert set(psutil.Process().children()) <= earlier
