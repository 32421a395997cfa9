"""Words for a shell's completion. Whatever goes wrong, there are only fewer of them."""

from ..batch.backends import backends_in_use
from ..config.settings import load_settings
from ..model.errors import VclustError
from ..system.debug_log import ignored


def job_words(kind: str | None) -> list[str]:
    """The words for jobs that have not ended: each `job_id`, each `job_name`, or else both."""
    with ignored(VclustError, OSError):
        jobs = [job for manager in backends_in_use(load_settings()) for job in manager.recorded()]
        ids = [job.id for job in jobs if kind != "job_name"]
        return ids + [job.name for job in jobs if job.name and kind != "job_id"]
    return []


def template_names() -> list[str]:
    from ..vm.templates.catalogue import Catalogue

    with ignored(VclustError, OSError):
        return Catalogue(load_settings()).templates.names()
    return []


def image_names() -> list[str]:
    from ..images.repository import Images

    with ignored(VclustError, OSError):
        return Images(load_settings()).names()
    return []
