"""Where vclust's own code and data files are."""

import json
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).parents[1]


def shipped(name: str) -> Path:
    """The path of a file of `schemas/`, `etc/` or `spank/`, in a wheel or in a checkout."""
    installed = PACKAGE / "data"
    return (installed if installed.is_dir() else PACKAGE.parent) / name


def load_schema(name: str) -> Any:
    return json.loads(shipped(f"schemas/{name}.schema.json").read_bytes())
