"""Indexes, manifests and configurations: of an OCI layout, a `docker save`, and a pull.

The input is one JSON object. Its `files` become those of a directory or of an archive, in their
order. A file `[NAME]` is named by its digest. So that changes do not all end at a wrong digest,
`<NAME>` stands for that in later files, and `"<NAME size>"` for its size.
"""

import gzip
import hashlib
import json
import re
from contextlib import suppress
from pathlib import PurePosixPath

from tests.support.containers import entry, hard_link, layer, symlink
from vclust.images.containers.manifests import download_size

from . import mutations
from .importing import imported, workplace

_LAYER = layer([entry("bin/x", b"#!", mode=0o755)])[:2048]
_PACKED = gzip.compress(_LAYER, mtime=0)
_SETTINGS = {
    "Env": ["A=b", "bare"],
    "Entrypoint": ["x"],
    "Cmd": ["y"],
    "Shell": ["sh", "-c"],
    "WorkingDir": "/w",
    "User": "1:2",
    "StopSignal": "SIGINT",
    "OnBuild": ["RUN x"],
    "Volumes": {"/v": {}},
    "ExposedPorts": {"80/tcp": {}},
    "Labels": {"a": None},
    "Healthcheck": {"Test": ["CMD", "x"], "Interval": 10**9, "Retries": 3, "StartPeriod": 1},
}


def run(data):
    try:
        files, form, tag = _unfolded(json.loads(data))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return False
    _check_download_size(files)
    with workplace() as work:
        (work / "x").write_bytes(_LAYER)  # which no path in the source may lead to
        if form == "directory":
            (work / "source").mkdir()
            for name, content in files.items():
                with suppress(OSError, ValueError):  # no file can have that name
                    (work / "source" / name).parent.mkdir(parents=True, exist_ok=True)
                    (work / "source" / name).write_bytes(content)
        else:
            top = "top/" if form == "within" else ""
            members = [entry(top + name, content) for name, content in files.items()]
            members += [symlink(f"{top}soft/layer.tar", "../layer.tar")]
            members += [hard_link(f"{top}hard.tar", f"{top}layer.tar")]
            archive = layer(members)
            (work / "source").write_bytes(gzip.compress(archive, 1) if form == "gzip" else archive)
        return imported(work, tag) is not None


def _check_download_size(files):
    def fetch(digest):
        name = digest.replace("sha256:", "blobs/sha256/")
        return files.get(name) or files.get("index.json") or files.get("manifest.json", b"")

    with suppress(ValueError):
        assert (size := download_size(fetch)) is None or size > 0


def _unfolded(given):
    """The files' contents by their paths, the source's form, and the tag to ask for."""
    files, known = {}, {}
    for name, value in {"[tar]": _LAYER, "[gzip]": _PACKED, **given["files"]}.items():
        content = value if isinstance(value, bytes) else json.dumps(value).encode()
        for mark, meaning in known.items():
            content = content.replace(mark.encode(), meaning.encode())
        if name.startswith("["):
            digest, short = hashlib.sha256(content).hexdigest(), name.strip("[]")
            known |= {f"<{short}>": digest, f'"<{short} size>"': str(len(content))}
            name = given["blobs"] + digest
        path = PurePosixPath(name.encode().decode())
        if not path.is_absolute() and ".." not in path.parts:
            files[name] = content
    return {"layer.tar": _LAYER} | files, given["form"], given["tag"] + ""


def seeds():
    def described(name, **more):
        return {"digest": f"sha256:<{name}>", "size": f"<{name} size>", **more}

    def made_for(architecture):
        return described("manifest", platform={"os": "linux", "architecture": architecture})

    rootfs = {"diff_ids": ["sha256:<tar>"] * 2}
    config = {"[config]": {"os": "linux", "architecture": "amd64", "config": _SETTINGS}}
    config["[config]"]["rootfs"] = rootfs
    manifest = {"config": described("config"), "layers": [described("gzip"), described("tar")]}
    named = [
        described(it, annotations={"org.opencontainers.image.ref.name": it})
        for it in ("index", "manifest")
    ]
    layout = config | {
        "[manifest]": manifest,
        "[index]": {"manifests": [made_for("arm64"), made_for("amd64")]},
        "index.json": {"manifests": named},
        "oci-layout": {},
    }
    pulled = config | {"manifest.json": manifest, "version": ""}

    def saved(*layers):
        image = {"Config": "blobs/sha256/<config>", "Layers": layers, "RepoTags": ["a/b:1"]}
        return config | {"manifest.json": [image]}

    sources = [
        *((layout, form, "index") for form in ("directory", "archive", "gzip", "within")),
        (pulled, "directory", ""),
        (saved("layer.tar", "blobs/sha256/<gzip>"), "directory", "b:1"),
        (saved("soft/layer.tar", "hard.tar"), "archive", ""),
    ]
    return [
        json.dumps(
            {"form": form, "tag": tag, "blobs": "" if files is pulled else "blobs/sha256/"}
            | {"files": files}
        ).encode()
        for files, form, tag in sources
    ]


def mutate(data, dice):
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        given = json.loads(data)
        if dice.random() < 0.1:
            path = dice.choice(re.findall(rb'"[^"]*[/<][^"]*"', data))
            return data.replace(path, dice.choice((b'"../x"', b'"sha256:../../../x"')), 1)
        if dice.random() < 0.85:
            given["files"] = mutations.changed(given["files"], dice)
            return json.dumps(given).encode()
    return mutations.text(data, dice, [*seeds(), b'"" 386 unknown'])
