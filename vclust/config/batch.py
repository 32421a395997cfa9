"""batch.yaml as a user's commands read it: the site's settings, and those of the scheduler."""

from pathlib import Path
from typing import Self

from msgspec.structs import replace

from .grid import READERS, GridSettings
from .site import BatchFile, SiteSettings, check_setting, check_together


class BatchSettings(SiteSettings, frozen=True):
    batch_args: tuple[str, ...] = ()
    grid: GridSettings = GridSettings()
    etcd_patched: tuple[str, ...] = ()  # releases whose build has the fixes, by the admin's word

    @classmethod
    def from_values(cls, file: BatchFile) -> Self:
        arguments = tuple(file.settings.get("batch-args", ()))
        grid = GridSettings.from_values(file.settings)
        patched = tuple(file.settings.get("etcd-patched", ()))
        site = super().from_values(file)
        return replace(site, batch_args=arguments, grid=grid, etcd_patched=patched)


def parse_batch(path: Path, text: bytes, complete: bool = True) -> BatchFile:
    from .document import parse_document

    cross_check = check_together if complete else lambda _: ()
    return parse_document(path, text, "batch", BatchFile, _check, cross_check)


def _check(field: str, text: str) -> str:
    if read := READERS.get(field.removeprefix("settings.")):
        read(text)
    return check_setting(field, text)
