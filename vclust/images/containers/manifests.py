"""Finds an image's configuration and layers in an OCI layout, a `docker save` or a pull."""

import hashlib
import posixpath
import re
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple, TypeVar

from msgspec import Struct, field

from ...model.container import ContainerConfig, Healthcheck
from ...model.text import printable, quoted
from ...system import codec
from .root import wrong_architecture
from .streams import Damaged, Part, Refused

T = TypeVar("T")
Files = Callable[[str], Part | None]  # by their paths in the directory or the archive

MAX_LAYERS = 1000
_MAX_DOCUMENT = 8 << 20
_MAX_DOCUMENTS = 1000
_DIGEST = r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}"
_ARCHITECTURES = ("amd64", "x86_64", "386")  # the best first
_NAMES = ("io.containerd.image.name", "org.opencontainers.image.ref.name")


class Layer(NamedTuple):
    part: Part
    digest: str  # of its bytes, if the source has that
    diff_id: str  # the digest of its content, unpacked


class Image(NamedTuple):
    config: ContainerConfig
    layers: list[Layer]


class _Platform(Struct):
    architecture: str = ""
    os: str = ""
    variant: str = ""

    def __str__(self) -> str:
        return printable(f"{self.os}/{self.architecture}"[:40])

    @property
    def fits(self) -> bool:
        return self.os == "linux" and self.architecture in _ARCHITECTURES


class _Descriptor(Struct, rename="camel"):
    digest: str
    size: int
    platform: _Platform | None = None
    annotations: dict[str, str] | None = None

    @property
    def names(self) -> list[str]:
        return [name for key in _NAMES if (name := (self.annotations or {}).get(key))]


class _Document(Struct):
    """An index, or the manifest of one image."""

    manifests: list[_Descriptor] | None = None
    config: _Descriptor | None = None
    layers: list[_Descriptor] | None = None


class _Saved(Struct, rename="pascal"):
    """An entry of the manifest of `docker save`."""

    config: str
    layers: list[str] | None = None
    repo_tags: list[str] | None = None


class _Health(Struct, rename="pascal"):
    """Its times are nanoseconds."""

    test: list[str] | None = None
    interval: int = 0
    timeout: int = 0
    retries: int = 0
    start_period: int = 0
    start_interval: int = 0


class _Settings(Struct, rename="pascal"):
    env: list[str] | None = None
    entrypoint: list[str] | None = None
    cmd: list[str] | None = None
    working_dir: str | None = None
    user: str | None = None
    stop_signal: str | None = None
    healthcheck: _Health | None = None
    volumes: dict[str, object] | None = None
    shell: list[str] | None = None
    exposed_ports: dict[str, object] | None = None
    labels: dict[str, str | None] | None = None
    on_build: list[str] | None = None


class _RootFs(Struct):
    diff_ids: list[str] | None = None


class _Config(_Platform):
    config: _Settings | None = None
    rootfs: _RootFs = field(default_factory=_RootFs)


def check_digest(part: Part, digest: str, what: str) -> None:
    algorithm, _, expected = digest.partition(":")
    with part.open() as file:
        if hashlib.file_digest(file, algorithm).hexdigest() != expected:
            raise Damaged(f"{what} does not match its digest")


def download_size(fetch: Callable[[str], bytes]) -> int | None:
    """The bytes of an image's blobs. `fetch` gets the manifest of a digest, or else the first."""
    found = codec.decode(fetch(""), _Document)
    entries = (it for it in found.manifests or () if it.platform and it.platform.fits)
    if (best := min(entries, key=_rank, default=None)) and re.fullmatch(_DIGEST, best.digest):
        found = codec.decode(fetch(best.digest), _Document)
    blobs = filter(None, (found.config, *(found.layers or ())))
    return sum({it.digest: max(it.size, 0) for it in blobs}.values()) or None


def holds_image(files: Files) -> bool:
    return bool(files("oci-layout") or files("manifest.json"))


def read_image(files: Files, tag: str) -> Image:
    """The image for this platform. `tag` chooses among several."""
    manifest, index = files("manifest.json"), files("index.json")
    if manifest and files("version"):  # as skopeo pulls it
        return _Layout(files, lambda digest: digest.partition(":")[2]).image(manifest)
    if manifest:
        return _saved_image(files, _decode(manifest, list[_Saved], "manifest.json"), tag)
    if not index:
        raise Damaged("index.json is missing")
    entries = _decode(index, _Document, "index.json").manifests or []
    layout = _Layout(files, lambda digest: "blobs/" + digest.replace(":", "/"))
    return layout.best(_chosen([(it.names, it) for it in entries], tag))


class _Layout:
    """Files that are named by their digests."""

    def __init__(self, files: Files, path_of: Callable[[str], str]) -> None:
        self._files = files
        self._path_of = path_of

    def best(self, entries: list[_Descriptor]) -> Image:
        others: set[str] = set()
        for manifest in self._manifests(entries, others):
            config = self._config(manifest)
            if config.fits:
                return self._image(manifest, config)
            others.add(str(config))
        others -= {"unknown/unknown", "/"}  # attestations and signatures
        if others:
            raise wrong_architecture(", ".join(sorted(others)[:10]))
        raise Refused("it holds no image")

    def image(self, part: Part) -> Image:
        manifest = _decode(part, _Document, "its manifest")
        return self._image(manifest, self._config(manifest))

    def _manifests(self, entries: list[_Descriptor], others: set[str]) -> Iterator[_Document]:
        """Those that may be for this platform, the best first. The rest go to `others`."""
        waiting = sorted(entries, key=_rank, reverse=True)
        for _ in range(_MAX_DOCUMENTS):
            if not waiting:
                return
            if (entry := waiting.pop()).platform and not entry.platform.fits:
                others.add(str(entry.platform))
            elif (found := self._document(entry, _Document, "a manifest")).manifests is None:
                yield found
            else:
                waiting += sorted(found.manifests, key=_rank, reverse=True)

    def _config(self, manifest: _Document) -> _Config:
        if not manifest.config:
            raise Refused("its manifest is of an obsolete kind, or not an image's")
        return self._document(manifest.config, _Config, "its configuration")

    def _image(self, manifest: _Document, config: _Config) -> Image:
        layers = enumerate(manifest.layers or (), 1)
        return _image(config, [(self._part(it, f"layer {n}"), it.digest) for n, it in layers])

    def _document(self, entry: _Descriptor, kind: type[T], what: str) -> T:
        return _decode(self._part(entry, what), kind, what, entry.digest)

    def _part(self, entry: _Descriptor, what: str) -> Part:
        if not (part := self._files(self._path_of(_checked(entry.digest)))):
            raise Damaged(f"{what} is missing")
        if part.size != entry.size:
            raise Damaged(f"{what} has {part.size} bytes, not {entry.size}")
        return part


def _rank(entry: _Descriptor) -> tuple[bool, str]:
    platform = entry.platform or _Platform()
    return platform.architecture == "386", platform.variant


def _saved_image(files: Files, images: list[_Saved], tag: str) -> Image:
    def find(path: str) -> tuple[Part, str]:
        """A file, and its digest if it is named by that."""
        is_inside = not posixpath.normpath(path).startswith(("/", "../"))
        if not is_inside or not (part := files(posixpath.normpath(path))):
            raise Damaged(f"{quoted(path)} is missing")
        named = re.fullmatch(r"(?:blobs/sha256/|sha256:)?([0-9a-f]{64})(?:\.json)?", path)
        return part, f"sha256:{named[1]}" if named else ""

    chosen = _chosen([(it.repo_tags or [], it) for it in images], tag)
    if len(chosen) != 1:
        raise Refused(f"it holds {len(chosen)} images without a tag", "Save one by itself.")
    part, digest = find(chosen[0].config)
    config = _decode(part, _Config, "its configuration", digest)
    return _image(config, [find(path) for path in chosen[0].layers or ()])


def _chosen(entries: list[tuple[list[str], T]], tag: str) -> list[T]:
    """The entries with that tag. Without one, all of them, unless they are different images."""

    def has_tag(name: str) -> bool:
        return tag in (name, name.rpartition("/")[2], name.rpartition(":")[2])

    found = [(names, it) for names, it in entries if not tag or any(map(has_tag, names))]
    distinct = {names[0]: getattr(it, "digest", id(it)) for names, it in found if names}
    if (tag and not found) or len(set(distinct.values())) > 1:
        known = printable(", ".join(name for names, _ in entries for name in names[:1])[:500])
        cause = "it holds several images" if found else f"it has no image {quoted(tag)}"
        raise Refused(cause, f"Write PATH:TAG, with one of: {known}." if known else "")
    return [it for _, it in found]


def _image(config: _Config, parts: list[tuple[Part, str]]) -> Image:
    if not config.fits:
        raise wrong_architecture(str(config))
    if len(parts) > MAX_LAYERS:
        raise Refused(f"its {len(parts)} layers are past the limit of {MAX_LAYERS}")
    if len(diff_ids := config.rootfs.diff_ids or []) != len(parts):
        raise Damaged("its manifest and its configuration name different layers")
    return Image(
        _container_config(config.config or _Settings(), config.architecture),
        [Layer(*it, _checked(diff_id)) for it, diff_id in zip(parts, diff_ids, strict=True)],
    )


def _container_config(given: _Settings, architecture: str) -> ContainerConfig:
    health = given.healthcheck or _Health()
    times = (health.interval, health.timeout, health.start_period, health.start_interval)
    interval, timeout, *start = (min(max(it, 0), 2**63) / 1e9 for it in times)
    retries = min(max(health.retries, 0), 2**31)
    found = ContainerConfig(
        env=tuple(it for it in given.env or () if it.find("=") > 0),
        entrypoint=tuple(given.entrypoint or ()),
        cmd=tuple(given.cmd or ()),
        workdir=given.working_dir or "",
        user=given.user or "",
        architecture=architecture,
        stop_signal=given.stop_signal or "",
        healthcheck=Healthcheck(tuple(health.test or ()), interval, timeout, retries, *start),
        volumes=tuple(sorted(given.volumes or ())),
        shell=tuple(given.shell or ()),
        exposed=tuple(sorted(given.exposed_ports or ())),
        labels=tuple(sorted((key, value or "") for key, value in (given.labels or {}).items())),
        on_build=tuple(given.on_build or ()),
    )
    lists = (found.env, found.entrypoint, found.cmd, found.healthcheck.test, found.volumes)
    words = chain(*lists, found.shell, (found.workdir, found.user, found.stop_signal))
    if not _is_passable("".join(words)):
        raise Refused("its configuration has text that no program can be given")
    return found


def _is_passable(text: str) -> bool:
    return len(text) < 1 << 20 and not re.search("[\0\ud800-\udfff]", text)


def _checked(digest: str) -> str:
    if not re.fullmatch(_DIGEST, digest):
        raise Damaged(f"{quoted(digest)} is not a digest")
    return digest


def _decode(part: Part, kind: type[T], what: str, digest: str = "") -> T:
    if part.size > _MAX_DOCUMENT:
        raise Refused(f"{what} is past the limit of {_MAX_DOCUMENT >> 20} MiB")
    if digest:
        check_digest(part, digest, what)
    try:
        with part.open() as file:
            return codec.decode(file.read(part.size), kind)
    except ValueError as error:
        raise Damaged(f"{what} is not valid: {printable(str(error)[:200])}") from None
