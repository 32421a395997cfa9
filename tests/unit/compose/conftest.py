from textwrap import dedent

import pytest

from vclust.compose.project import load
from vclust.model.errors import UsageError


class Shop:
    """A project's directory, which is also the working directory."""

    def __init__(self, path):
        self.path = path
        self.notices = []

    def write(self, files):
        for name, text in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            data = text if isinstance(text, bytes) else dedent(text).removeprefix("\n").encode()
            (self.path / name).write_bytes(data)

    def load(self, text=None, files=(".",), environment=None, **options):
        if text is not None:
            self.write({"compose.yaml": text})
        self.notices.clear()
        return load(files, environment=environment or {}, notice=self.notices.append, **options)

    def service(self, keys, **options):
        """Read one service with these keys, the first of which is on line 4."""
        lines = "".join(f"    {line}\n" for line in dedent(keys).strip("\n").split("\n"))
        return self.load(f"services:\n  web:\n    image: app\n{lines}", **options).services[0]

    def refusals(self, text=None, **options):
        with pytest.raises(UsageError) as error:
            self.load(text, **options)
        return str(error.value).split("\n")


@pytest.fixture
def shop(tmp_path, monkeypatch):
    (path := tmp_path / "shop").mkdir()
    monkeypatch.chdir(path)
    return Shop(path)
