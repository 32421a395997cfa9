"""batch.yaml as a user's commands read it: the site's settings, and those of the scheduler."""

from collections.abc import Iterator
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from .files import TRUE
from .grid import READERS, GridSettings
from .site import BatchFile, SiteSettings, check_setting, check_tls


class BatchSettings(SiteSettings, frozen=True):
    batch_args: tuple[str, ...] = ()
    grid: GridSettings = GridSettings()

    @classmethod
    def from_values(cls, file: BatchFile) -> Self:
        arguments = tuple(file.settings.get("batch-args", ()))
        grid = GridSettings.from_values(file.settings)
        return replace(super().from_values(file), batch_args=arguments, grid=grid)


def parse_batch(path: Path, text: bytes, complete: bool = True) -> BatchFile:
    from .document import parse_document

    cross_check = _check_together if complete else lambda _: ()
    return parse_document(path, text, "batch", BatchFile, _check, cross_check)


def _check(field: str, text: str) -> str:
    if read := READERS.get(field.removeprefix("settings.")):
        read(text)
    return check_setting(field, text)


def _check_together(file: BatchFile) -> Iterator[tuple[str, str]]:
    """Yield each field that does not go with the others, and what is wrong with it."""
    values, auth = file.settings, file.settings.get("etcd-auth-type", "none")
    has_plugin = values.get("spank-plugin") in TRUE
    if not file.type:
        yield "type", "it is missing. Write `type: local`."
    if has_plugin and file.type in ("local", "drmaa"):
        yield "settings.spank-plugin", "it needs `type: slurm`."
    of_etcd = [key for key in values if key.startswith(("etcd-", "setup-", "munge-"))]
    for key, is_needed, cause in (
        ("etcd-servers", of_etcd or has_plugin, of_etcd[0] if of_etcd else "spank-plugin"),
        ("etcd-client-key", "etcd-client-cert" in values, "etcd-client-cert"),
        ("etcd-client-cert", "etcd-client-key" in values, "etcd-client-key"),
        ("munge-brokers", auth == "munge", "munge authentication"),
        ("setup-helper", auth != "none" and file.type == "local", f"{auth} authentication"),
    ):
        if is_needed and not values.get(key):
            reason = "it is empty." if key == cause else f"it is missing, and {cause} needs it."
            yield f"settings.{key}", reason
    yield from check_tls(file)
