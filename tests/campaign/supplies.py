"""What jobs need before a round begins: images, a registry, templates and drives."""

import gzip
import hashlib
import json
import os
import shlex
import shutil
from functools import partial

from tests.support import debian_image
from tests.support.containers import busybox_system, entry, symlink, write_image
from tests.support.user import eventually

REGISTRY = "127.0.0.1:5000"
DRIVE_BYTES = 1 << 20
_PAYLOAD_BYTES = 24 << 20  # so that a pull lasts long enough to be hit
_SETTINGS = {
    "version": "0.1",
    "storage": {"filesystem": {"rootdirectory": "/opt/lab/registry"}},
    "http": {"addr": REGISTRY},
}
_DOCKERFILE = """\
FROM container
COPY part /part
RUN cat /part /part >/payload
RUN rm /part
"""
_DEBIAN = "debian: {inherits: debian, warm: true, memory: 512}"
_APPLETS = ("md5sum", "printf", "taskset")


def _system():
    return [*busybox_system(), *(symlink(f"bin/{name}", "busybox") for name in _APPLETS)]


def start_registry(arena):
    """On the loopback of the users' host."""
    arena.put("/opt/lab/registry.yml", json.dumps(_SETTINGS))
    serve = "docker-registry serve /opt/lab/registry.yml </dev/null >/dev/null 2>&1 &"
    arena.as_root(serve, arena.desk)
    eventually(lambda: arena.as_root("ss -Hltn sport = 5000", arena.desk), 120)


def _is_new(arena, *thing):
    is_new = thing not in arena.provided
    arena.provided.add(thing)
    return is_new


def _provide_guest(arena, plan, sh):
    if plan.guest == "container" and _is_new(arena, "container", plan.user):
        write_image(place := arena.root_of() / "opt/lab/container", _system())
        sh("vclust image import /opt/lab/container container")
        shutil.rmtree(place)
    if plan.guest == "debian" and _is_new(arena, "debian", plan.user):
        shutil.copyfile(debian_image.obtain(), place := arena.root_of() / "opt/lab/debian.qcow2")
        sh("vclust image import /opt/lab/debian.qcow2 debian")
        place.unlink()
        sh("cat >.config/vclust/templates.yaml", feed=_DEBIAN)
        first = "vclust alloc --boot-timeout 900 debian -- true"  # makes its warm image
        boot = arena.start(first, plan.user, arena.desk)
        assert not boot.wait(), boot.stderr.read()


def _provide_source(arena, plan, tag, sh):
    """Return the checksum of the /payload that the job's image is to have."""
    payload = os.urandom(_PAYLOAD_BYTES if plan.source == "pull" else 1 << 20)
    if plan.source == "build":
        sh(f"mkdir {tag}/context; cat >{tag}/context/Dockerfile", feed=_DOCKERFILE)
        (arena.home_of(plan.user) / tag / "context/part").write_bytes(payload)
        return hashlib.md5(2 * payload).hexdigest()
    if _is_new(arena, "registry"):
        start_registry(arena)
    place, pack = arena.root_of() / "opt/lab/pushed", partial(gzip.compress, compresslevel=0)
    write_image(place, _system(), [entry("payload", payload)], pack=pack)
    push = f"skopeo copy -q --dest-tls-verify=false oci:/opt/lab/pushed docker://{REGISTRY}/{tag}"
    arena.as_root(f"{push}; rm -r /opt/lab/pushed", arena.desk)
    return hashlib.md5(payload).hexdigest()


def provide(arena, plan, tag):
    """Give the job a directory and a template named `tag`. Return its payload's checksum."""
    sh = partial(arena.sh, user=plan.user, host=arena.desk)
    sh(f"mkdir -p {tag}/mount")
    _provide_guest(arena, plan, sh)
    place = f"/home/{plan.user}/{tag}"
    template = {"inherits": f"{tag}-image" if plan.source else plan.guest.rpartition(",")[2]}
    if "mount" in plan.stores:
        template["mount-points"] = {"d": {"path": f"{place}/mount", "guest-path": "/d"}}
    if "drive" in plan.stores:
        template |= {"persistent-drives": [f"{place}/drive-%{{vm_rank}}"], "warm": False}
        for rank in range(plan.count):
            sh(f"fallocate -l {DRIVE_BYTES} {tag}/drive-{rank}")
    if plan.guest != "host":
        text = shlex.quote(json.dumps({tag: template}))
        sh(f"echo {text} >.config/vclust/templates.d/{tag}.yaml")
    return _provide_source(arena, plan, tag, sh) if plan.source else None


def take_back(arena, plan, tag):
    """An arena's files are in memory."""
    script = f"rm -rf {tag} .config/vclust/templates.d/{tag}.yaml"
    if plan.source:
        script += f"; vclust image delete {tag}-image || :"
    arena.sh(script, user=plan.user, host=arena.desk)
    if plan.source == "pull":
        arena.as_root("rm -rf /opt/lab/registry/*")
