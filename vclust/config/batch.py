"""batch.yaml as a user's commands read it: the site's settings, and those of the scheduler."""

from pathlib import Path
from typing import Self

from msgspec.structs import replace

from .files import TRUE
from .grid import READERS, GridSettings
from .site import BatchFile, SiteSettings, check_name, check_setting, check_together


class BatchSettings(SiteSettings, frozen=True):
    batch_args: tuple[str, ...] = ()
    grid: GridSettings = GridSettings()
    spank_plugin: bool = False
    sudo_group: str | None = None
    compaction: bool = True
    etcd_patched: tuple[str, ...] = ()  # releases whose build has the fixes, by the admin's word

    @classmethod
    def from_values(cls, file: BatchFile) -> Self:
        return replace(
            super().from_values(file),
            batch_args=tuple(file.settings.get("batch-args", ())),
            grid=GridSettings.from_values(file.settings),
            spank_plugin=file.settings.get("spank-plugin") in TRUE,
            sudo_group=file.settings.get("sudo-group"),
            compaction=file.settings.get("etcd-compaction") != "none",
            etcd_patched=tuple(file.settings.get("etcd-patched", ())),
        )


def parse_batch(path: Path, text: bytes, complete: bool = True) -> BatchFile:
    from .document import parse_document

    cross_check = check_together if complete else lambda _: ()
    return parse_document(path, text, "batch", BatchFile, _check, cross_check)


def _check(field: str, text: str) -> str:
    if read := READERS.get(field.removeprefix("settings.")):
        read(text)
    if field == "settings.sudo-group":
        check_name(r"\w[\w.-]*", "group", text)
    return check_setting(field, text)
