"""Container images for tests: layers from lists of entries, and OCI layouts of those."""

import gzip
import hashlib
import io
import json
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

MEDIA = "application/vnd.oci.image"
# cap_net_raw, permitted and effective
CAPABILITY = bytes.fromhex("0100000200200000000000000000000000000000")


def entry(name, content=b"", kind=tarfile.REGTYPE, attributes=None, **fields):
    """A member of a layer, and its content."""
    member = tarfile.TarInfo(name)
    member.type, member.size = kind, len(content)
    member.mode = 0o755 if kind == tarfile.DIRTYPE else 0o644
    for key, value in fields.items():
        setattr(member, key, value)
    for key, value in (attributes or {}).items():
        member.pax_headers[f"SCHILY.xattr.{key}"] = value.decode(errors="surrogateescape")
    return member, content


def directory(name, **fields):
    return entry(name, kind=tarfile.DIRTYPE, **fields)


def symlink(name, target, **fields):
    return entry(name, kind=tarfile.SYMTYPE, linkname=target, **fields)


def hard_link(name, target):
    return entry(name, kind=tarfile.LNKTYPE, linkname=target)


def program(name):
    """busybox, which needs no libc, and does what its name says."""
    return entry(name, Path(shutil.which("busybox")).read_bytes(), mode=0o755)


def host_program(path):
    """As a distribution has it, with its loader and its libc."""
    listing = subprocess.check_output(["ldd", path], text=True).split()
    files = [path, *(word for word in listing if word.startswith("/"))]
    return [entry(it[1:], Path(it).read_bytes(), mode=0o755) for it in files]


def small_system():
    applets = ("sh", "cat", "echo", "env", "id", "ls", "pwd", "true", "sleep", "stat")
    return [
        program("bin/busybox"),
        *(symlink(f"bin/{name}", "busybox") for name in applets),
        entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\napp:x:1234:2345::/home/app:/bin/sh\n"),
        entry("etc/group", b"root:x:0:\napp:x:2345:\nstaff:x:50:app\n"),
    ]


def layer(entries):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for member, content in entries:
            archive.addfile(member, io.BytesIO(content))
    return data.getvalue()


def with_checksums(data):
    """A spoilt tar archive, with the checksums of its headers made right again."""
    data = bytearray(data)
    for start in range(0, len(data), 512):
        if data[start + 257 : start + 262] == b"ustar":
            data[start + 148 : start + 156] = b" " * 8
            data[start + 148 : start + 156] = b"%06o\0 " % sum(data[start : start + 512])
    return bytes(data)


def squashed(entries, *options):
    """A SquashFS with small blocks, which is the same each time."""
    with tempfile.TemporaryDirectory() as work:
        argv = ["sqfstar", "-quiet", "-nopad", "-mkfs-time", "0", "-all-time", "0", "-b", "4096"]
        argv += [*options, f"{work}/it"]
        subprocess.run(argv, input=layer(entries), stdout=subprocess.DEVNULL, check=True)
        return Path(work, "it").read_bytes()


def sha256(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


class Layout:
    """An OCI layout in a new directory."""

    def __init__(self, path):
        self.path = path
        (path / "blobs/sha256").mkdir(parents=True)
        (path / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
        self._tagged = []

    def blob_path(self, descriptor):
        return self.path / "blobs" / descriptor["digest"].replace(":", "/")

    def blob(self, kind, data):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        descriptor = {"mediaType": f"{MEDIA}.{kind}", "digest": sha256(data), "size": len(data)}
        self.blob_path(descriptor).write_bytes(data)
        return descriptor

    def manifest(self, layers, architecture="amd64", pack=gzip.compress, diff_ids=(), **config):
        """`layers` are tar archives."""
        self.layers = [self.blob("layer.v1.tar+gzip", pack(it)) for it in layers]
        self.diff_ids = [*(diff_ids or map(sha256, layers))]
        return self.manifest_of(self.layers, self.diff_ids, architecture, **config)

    def manifest_of(self, layers, diff_ids, architecture="amd64", **config):
        """`layers` are descriptors."""
        rootfs = {"type": "layers", "diff_ids": diff_ids}
        settings = {"architecture": architecture, "os": "linux", "config": config, "rootfs": rootfs}
        self.config = self.blob("config.v1+json", settings)
        document = {"schemaVersion": 2, "config": self.config, "layers": layers}
        return self.blob("manifest.v1+json", document | {"mediaType": f"{MEDIA}.manifest.v1+json"})

    def index(self, **manifests):
        """An index with a manifest for each architecture."""
        rows = [
            it | {"platform": {"os": name if name == "unknown" else "linux", "architecture": name}}
            for name, it in manifests.items()
        ]
        document = {"schemaVersion": 2, "mediaType": f"{MEDIA}.index.v1+json", "manifests": rows}
        return self.blob("index.v1+json", document)

    def tag(self, descriptor, name="latest"):
        names = {"org.opencontainers.image.ref.name": name}
        self._tagged.append(descriptor | {"annotations": names})
        index = {"schemaVersion": 2, "manifests": self._tagged}
        (self.path / "index.json").write_text(json.dumps(index))
        return self


def write_image(path, *layers, **options):
    """A layout with one image, whose layers are lists of entries."""
    layout = Layout(path)
    return layout.tag(layout.manifest([*map(layer, layers)], **options))


def busybox_system():
    """With all that the services of Compose files use in the tests."""
    applets = "chown cp date dd grep hostname httpd kill mkdir nc ping rm touch test wc wget"
    return [*small_system(), *(symlink(f"bin/{name}", "busybox") for name in applets.split())]
