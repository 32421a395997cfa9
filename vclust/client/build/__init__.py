"""Making an image of a Dockerfile."""

from ...images.repository import Revision
from ...model.errors import UsageError
from ...model.report import Reporter
from ...model.stack.project import Build


def build_image(build: Build, name: str, reporter: Reporter) -> Revision:
    """Add a revision to the image of that name or tag, unless its latest is of the same build."""
    raise UsageError("building images is not written yet.")
