"""Making an image of a Dockerfile."""

from .builder import build_image
from .options import Options

__all__ = ["Options", "build_image"]
