"""A private cluster of real virtual machines for the life of one job.

The names in ``__all__`` are the whole public Python interface. Every submodule is internal.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .api import *

__version__ = "0.2.0.dev0"

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Load the interface on first use, since every command and agent imports this package."""
        from importlib.util import find_spec

        may_be_public = name.isidentifier() and name[0] != "_" and not find_spec(f"vclust.{name}")
        if may_be_public or name == "__all__":
            from . import api

            if name in ("__all__", *api.__all__):
                return globals().setdefault(name, getattr(api, name))  # looked up only once
        raise AttributeError(f"module 'vclust' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __getattr__("__all__")
