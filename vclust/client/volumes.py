"""The user's named volumes."""

from ..config.settings import load_settings
from ..vm.storage.volumes import VolumeInfo, VolumeStore

__all__ = ["VolumeInfo", "Volumes"]


class Volumes:
    """The named volumes of Compose files, which outlast their jobs."""

    def __init__(self) -> None:
        self._store = VolumeStore(load_settings())

    def list(self) -> list[VolumeInfo]:
        return [self._store.describe(name) for name in self._store.names()]

    def create(self, name: str) -> None:
        """Make an empty volume, as one that is `external` must be, unless it is there."""
        self._store.create(name)

    def delete(self, *names: str) -> None:
        """Delete volumes with all their data. One that a job is using is refused."""
        for name in names:
            self._store.describe(name)
        for name in dict.fromkeys(names):
            self._store.delete(name)
