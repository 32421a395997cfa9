"""The untyped way to `cache.read_cached`, for templates.py."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import cache
from .files import SITE_DIR as SITE_DIR


def read_cached(path: Path, copy: Path, parse: Callable[[Path, bytes], Any]) -> Any:
    return cache.read_cached(path, copy, parse, dict) or {}
