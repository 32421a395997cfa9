"""Images: the user's repository, and the site's.

A revision is a directory NAME/NUMBER with a record and all of its files. It is made elsewhere and
renamed into place. Revisions and checkpoints share files as hard links, so removing one never harms
another. What a job needs is only set aside, until that has ended.
"""

import errno
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import asdict, replace

from ..config.settings import Settings
from ..model.container import ContainerConfig
from ..model.definition import HOSTFS, NAME
from ..model.errors import UsageError, VclustError, nearest, os_errors_as
from ..model.request import Use
from ..model.text import quoted
from ..system.debug_log import ignored
from ..system.directories import make_directory
from ..system.files import entries, refresh, remove_tree, remove_trees, sync
from ..system.records import read_record, write_record
from .leases import ids_in_use

MAX_LAYERS = 16  # a read may have to try each
_RECORD = "revision.json"
_IS_SITE = {"user": False, "site": True, "global": True}  # the last is pcocc's word
_ABANDONED_SECONDS = 86400
_SITE_KEEPS_SECONDS = 30 * 86400  # users' jobs can leave no record there


class Deleted(UsageError):
    def __init__(self, label: str) -> None:
        super().__init__(f"{label} has just been deleted.")


class Content(NamedTuple):
    """What a new revision is made of. `_Record` describes the fields."""

    size: int = 0
    layers: tuple[str, ...] = ()
    kernel: str = ""
    initramfs: str = ""
    modules: str = ""
    container: ContainerConfig | None = None
    origin: str = ""
    origin_stamp: str = ""

    @property
    def files(self) -> list[str]:
        return [*self.layers, *filter(None, (self.kernel, self.initramfs, self.modules))]


class _Record(Struct):
    """A revision as it is stored. Files go by their names in its directory."""

    id: str
    created: float
    note: str
    size: int  # of the disk
    layers: tuple[str, ...]
    kernel: str  # an image like tiny has this and the next, and no layers
    initramfs: str
    files: dict[str, int]  # their sizes
    modules: str = ""  # of an image like tiny: the disk with its kernel's modules
    container: ContainerConfig | None = None  # if its layers are a container's root
    origin: str = ""  # the reference that it was pulled by, or the path that it was imported from
    origin_stamp: str = ""  # changes when the files at that path do


class Revision(_Record, kw_only=True):
    """A revision as it has been found, with the paths of its files in place of their names."""

    repository: Path
    name: str
    number: int

    @property
    def label(self) -> str:
        return f"{self.name}@{self.number}"

    @property
    def use(self) -> Use:
        return Use(str(self.repository), self.id)

    @property
    def directory(self) -> Path:
        return self.repository / self.name / str(self.number)


@contextmanager
def reading(revision: Revision | None) -> Iterator[None]:
    """Raise `Deleted` if the block fails, and the revision has been deleted meanwhile."""
    try:
        yield
    except (VclustError, OSError):
        if revision and not os.path.exists(revision.directory):
            raise Deleted(revision.label) from None
        raise


def set_aside(revision: Use) -> Path | None:
    """The directory that has the files of a deleted revision, while jobs still use it."""
    found = entries(Path(revision.home, ".deleted"))
    return next((path for path in found if path.stem == revision.id), None)


def destination(text: str) -> tuple[bool | None, str]:
    """Read `[user:|site:]NAME`, for a new revision. Return whether it is the site's, if it says."""
    scope, _, name = text.partition(":")
    is_site, name = (_IS_SITE[scope], name) if name and scope in _IS_SITE else (None, text)
    check_name(name)
    return is_site, name


def check_name(name: str) -> None:
    if found := re.fullmatch(f"({NAME}):{NAME}", name):
        raise UsageError(
            f"{quoted(name)} cannot name an image, as there is no repository {quoted(found[1])}.",
            "Write NAME or user:NAME, or as an admin site:NAME.",
        )
    if not re.fullmatch(NAME, name) or name == "host":
        raise UsageError(
            f"{quoted(name)} cannot name an image.",
            "Use up to 64 letters, digits, '_', '.', '+' and '-', and not `host`.",
        )


class Repository:
    def __init__(self, root: Path, is_site: bool) -> None:
        self.root = root
        self.is_site = is_site

    def names(self) -> list[str]:
        found = (name for name in self._listing(self.root) if re.fullmatch(NAME, name))
        return sorted(filter(self.numbers, found))

    def numbers(self, name: str) -> list[int]:
        found = self._listing(self.root / name)
        return sorted(int(word) for word in found if re.fullmatch("[1-9][0-9]*", word))

    def read(self, name: str, number: int) -> Revision:
        directory = self.root / name / str(number)
        record = read_record(directory / _RECORD, _Record)
        with suppress(FileNotFoundError):
            if record and record.files == _sizes(directory, record.files):
                layers = tuple(str(directory / layer) for layer in record.layers)
                kernel, initramfs, modules = (
                    it and str(directory / it)
                    for it in (record.kernel, record.initramfs, record.modules)
                )
                found = replace(
                    record, layers=layers, kernel=kernel, initramfs=initramfs, modules=modules
                )
                return Revision(**asdict(found), repository=self.root, name=name, number=number)
        if number not in self.numbers(name):
            raise Deleted(f"{name}@{number}")
        raise UsageError(
            f"{directory} is damaged.",
            f"Use another revision, or: vclust image delete {name}@{number}",
        )

    @contextmanager
    def staging(self) -> Iterator[Path]:
        if self.is_site:
            self._make_public(self.root)
        self.purge()
        directory = make_directory(self.root / ".staging" / os.urandom(8).hex())
        try:
            with os_errors_as(VclustError, f"cannot write in {self.root}"):
                yield directory
        finally:
            remove_tree(directory)

    def publish(self, staged: Path, name: str, note: str, content: Content) -> Revision:
        """Make the staged files the image's next revision."""
        refresh(staged)
        files = _sizes(staged, content.files)
        record = _Record(staged.name, time.time(), note, files=files, **content._asdict())
        write_record(staged / _RECORD, record)
        if self.is_site:
            for path in (*staged.iterdir(), staged):
                path.chmod(0o755 if path == staged else 0o444)
        sync(staged)
        home = self._make_public(self.root / name) if self.is_site else self.root / name
        make_directory(home)
        used = (path.name.removeprefix(".was-") for path in home.iterdir())
        number = max((int(word) for word in used if word.isdecimal()), default=0)
        while True:
            try:
                staged.rename(home / str(number := number + 1))
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
            else:
                sync(home)
                return self.read(name, number)

    def revisions_of(self, name: str) -> list[Path]:
        return [self.root / name / str(number) for number in self.numbers(name)]

    def directories(self) -> list[Path]:
        """Those of all revisions of all images."""
        return [path for name in self.names() for path in self.revisions_of(name)]

    def delete(self, name: str, numbers: list[int]) -> bool:
        """Delete those revisions. Return whether a job keeps some of their files."""
        aside, moved = make_directory(self.root / ".deleted"), []
        for number in numbers:
            directory = self.root / name / str(number)
            record = read_record(directory / _RECORD, _Record)
            known = record.id if record else ""
            (self.root / name / f".was-{number}").touch()  # so that no number is given twice
            with suppress(FileNotFoundError):  # another command has just deleted it
                moved.append(directory.rename(aside / f"{known}.{os.urandom(4).hex()}"))
                os.utime(moved[-1])
        self.purge()
        return any(map(Path.exists, moved))

    def purge(
        self, timeout: float = _ABANDONED_SECONDS, dry_run: bool = False
    ) -> list[tuple[Path, int]]:
        """Remove what was deleted and is not in use, and what killed commands have left."""
        aside, in_use = entries(self.root / ".deleted"), ids_in_use(self.root)
        doomed = [path for path in aside if path.stem not in in_use]
        if self.is_site:
            doomed = [path for path in doomed if _age(path) > _SITE_KEEPS_SECONDS]
        doomed += [p for p in entries(self.root / ".staging") if _age(p) > timeout]
        return remove_trees(doomed, dry_run)

    @staticmethod
    def _listing(directory: Path) -> list[str]:
        """List a directory. A site may hide an image, or a repository, from some users."""
        refresh(directory)
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            return os.listdir(directory)
        return []

    @classmethod
    def _make_public(cls, path: Path) -> Path:
        if not path.is_dir():
            cls._make_public(path.parent)
            make_directory(path).chmod(0o755)
        return path


def _sizes(directory: Path, names: Iterable[str]) -> dict[str, int]:
    return {name: (directory / name).stat().st_size for name in names}


def _age(directory: Path) -> float:
    with ignored(OSError):
        return time.time() - max(p.stat().st_mtime for p in (directory, *directory.iterdir()))
    return 0


class Images:
    """All repositories. The user's images hide the site's of the same name."""

    def __init__(self, settings: Settings) -> None:
        self.own = Repository(settings.image_dir, is_site=False)
        self.sites = [Repository(Path(root), is_site=True) for root in settings.site_images]
        self.all = [self.own, *self.sites]
        # The repositories that each prefix of a name means.
        self.scopes = {it: self.sites if site else [self.own] for it, site in _IS_SITE.items()}
        self.scopes[""] = self.all

    def names(self) -> list[str]:
        return sorted({name for repository in self.all for name in repository.names()})

    def locate(
        self, reference: str, among: list[Repository] | None = None
    ) -> tuple[Repository, str, list[int]]:
        """The revisions that `[user:|site:]NAME[@NUMBER]` means."""
        scope, _, rest = reference.rpartition(":")
        name, at, number = rest.partition("@")
        if scope not in self.scopes or not re.fullmatch(NAME, name):
            raise UsageError(
                f"{quoted(reference)} is not the name of an image.",
                "To use a file, run: vclust image import FILE NAME",
            )
        for repository in (it for it in self.scopes[scope] if among is None or it in among):
            if numbers := repository.numbers(name):
                if at and number not in map(str, numbers):
                    known = ", ".join(map(str, numbers))
                    raise UsageError(
                        f"{name} has no revision {quoted(number)}.", f"It has {known}."
                    )
                return repository, name, [int(number)] if at else numbers
        names = [other for other in self.names() if other != name]
        advice = nearest(name, names) if names else "Add it with: vclust image import FILE NAME"
        raise UsageError(f"there is no image {quoted(reference)}.", advice)

    def find(self, reference: str) -> Revision:
        repository, name, numbers = self.locate(reference)
        return repository.read(name, numbers[-1])

    def reference_to(self, revision: Revision) -> str:
        """What `find` takes for just that revision."""
        return f"{'user' if revision.repository == self.own.root else 'site'}:{revision.label}"

    def for_template(self, reference: str) -> Revision | None:
        """The revision that a template's `image` means, or None for a guest that vclust makes."""
        if reference in ("tiny", HOSTFS) and not any(it.numbers(reference) for it in self.all):
            return None
        return self.find(reference)

    def revisions(self) -> Iterator[Revision]:
        """All that can be read: the user's first, and of each image the latest first."""
        for repository in self.all:
            for name in repository.names():
                for number in reversed(repository.numbers(name)):
                    with ignored(VclustError):
                        yield repository.read(name, number)
