"""The fuzzers that are too small for a module each."""

import io
import json
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from msgspec import to_builtins

from tests.support.specs import tiny_spec
from vclust.batch.slurm import host_lists
from vclust.checkpoints import store
from vclust.checkpoints.work import Work
from vclust.client.tasks.lists import parse_commands
from vclust.guest import wire
from vclust.guest.command import Result
from vclust.images import blobs
from vclust.jobs.vm_sets import ranks_in
from vclust.model import definition
from vclust.model.errors import VclustError
from vclust.model.hosts.counts import parse_counts
from vclust.model.request import Request
from vclust.privileged.requests import parse_request
from vclust.tasks.log import History
from vclust.vm.spec import SavedVm

CLUSTER = "0" * 8 + "-0000" * 3 + "-" + "0" * 12
VERBS = ("init", "create", "delete", "step-create")


def text(data):
    return data.decode(errors="surrogateescape")


def definitions(data):
    with suppress(VclustError):
        ranks = definition.parse_definition(text(data))
        assert 0 < len(ranks) <= definition.MAX_RANKS
        assert len(ranks) == sum(count for _, count in definition.parse_parts(text(data)))


def frames(data):
    """Whole or byte by byte, the same comes out."""

    def decode(pieces):
        decoder, found = wire.Decoder(wire.MAX_REPLY), []
        with suppress(wire.ProtocolError):
            for piece in pieces:
                for kind, channel, payload in decoder.feed(memoryview(piece)):
                    found += [
                        (kind, channel, it)
                        for it in (payload if kind in wire.STREAMS else [payload])
                    ]
                    if kind is wire.Kind.RESULT:
                        json.dumps(Result.from_json(wire.decode(payload)), allow_nan=False)
        return found

    assert decode([data]) == decode(data[at : at + 1] for at in range(len(data)))


def requests(data):
    with suppress(VclustError):
        request = parse_request(VERBS[sum(data[:1]) % len(VERBS)], data[1:])
        for value in request.values():
            assert not isinstance(value, str) or not {"\n", "\0", "\x1b"} & set(value)
        assert len(request.get("cluster", CLUSTER)) == len(CLUSTER)
        assert "/" not in request.get("cluster", "") + (request.get("name") or "")


def hosts(data):
    with suppress(VclustError):
        found = host_lists.parse_hosts(text(data))
        assert 0 < len(found) <= host_lists.MAX_HOSTS
        assert host_lists.parse_hosts(",".join(found[:50])) == found[:50]
    with suppress(VclustError):
        counts = parse_counts(text(data))
        assert parse_counts(host_lists.format_counts(counts)) == counts
    with suppress(VclustError):
        assert set(ranks_in(text(data), 8)) <= set(range(8))


@cache
def _checkpoint():
    scratch = tempfile.TemporaryDirectory(prefix="vclust-fuzz-")
    (files := store.new_generation(Path(scratch.name))).mkdir()
    (files / "part").write_text("memory")
    name = (files / "part").rename(files / f"{blobs.checksum(files / 'part')}.memory").name
    saved = SavedVm(tiny_spec(name, name), name, "tcg", "0" * 32, True)
    store.commit(files, Request("tiny"), [saved], Work())
    content = json.loads((files.parent / store.MANIFEST).read_bytes())
    del content["sha256"], content["format"], content["directory"]
    return scratch, files.rename(files.with_name("files-" + "0" * 16)), content


def manifests(data):
    """With a right checksum, as anybody can give it, so that what follows that is reached."""
    _, files, _ = _checkpoint()
    with suppress(ValueError, TypeError, RecursionError):
        content = {"directory": files.name} | json.loads(data)
        number = content.pop("format", store.FORMAT)
        data = json.dumps({"format": number, **content, "sha256": store._digest(content)}).encode()
    (files.parent / store.MANIFEST).write_bytes(data)
    with suppress(VclustError):
        for vm in store.load(files.parent).vms:
            assert all(Path(path).parent == files for path in vm.files)


def logs(data):
    with suppress(VclustError):
        history = History("log", {}).take(io.BytesIO(data))
        assert history.size <= len(data)
        json.dumps(
            to_builtins([task.describe() for task in history.tasks.values()]), allow_nan=False
        )


def lists(data):
    with suppress(ValueError):
        assert all(line and not {"\0", "\n"} & set(line) for line in parse_commands(data))


def _request_seeds():
    common = {"cluster": CLUSTER, "name": "a", "definition": "tiny:2", "time_limit": 60}
    create = {"vm_count": 2, "cpus": 1, "core_set": [0], "memory": 512}
    create |= dict.fromkeys(("exclusive", "may_wait", "enter"), False)
    step = {"counts": "2(x3),1", "resource_set": "", "password": False}
    bodies = [{"rejected": True}, common | create, {"cluster": CLUSTER, "job": "7"}, common | step]
    return [bytes([number]) + json.dumps(body).encode() for number, body in enumerate(bodies)]


def seeds(name):
    result = wire.encode(Result("exited", 0, "", 0.5, 4096)._asdict())
    return {
        "definition": lambda: [b"tiny:4,host", b"host:65000"],
        "wire": lambda: [
            wire.frame(wire.Kind.STDOUT, 1, b"ab") + wire.frame(wire.Kind.RESULT, 1, result)
        ],
        "request": _request_seeds,
        "hosts": lambda: [b"a[0010,0011],b5,c[1-3]x[7]", b"2(x3),1", b"vm[0-3,7]!vm2"],
        "manifest": lambda: [json.dumps(_checkpoint()[2]).encode()],
        "task-log": lambda: [
            (Path(__file__).parents[1] / "unit/tasks/task-log-format-1.jsonl").read_bytes()
        ],
        "task-list": lambda: [b"\xef\xbb\xbfecho 1\r\n\r\n# note\r\necho \\ \n"],
    }[name]()


TARGETS = {
    "definition": definitions,
    "wire": frames,
    "request": requests,
    "hosts": hosts,
    "manifest": manifests,
    "task-log": logs,
    "task-list": lists,
}
