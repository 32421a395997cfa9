"""The names of vclust's keys in etcd. doc/internals/state.md says what each holds."""

from urllib.parse import quote

ROOT = "/vclust/"
GLOBAL = ROOT + "global/"  # root writes, all read
PUBLIC = ROOT + "public/"
ROOT_USER = "root"
COUNTER = GLOBAL + "ids/counter"
OFFSET = GLOBAL + "ids/offset"
COMPACTION = GLOBAL + "compaction"
JOBS = GLOBAL + "jobs/"
ENDED = GLOBAL + "ended/"
CLUSTERS = GLOBAL + "clusters/"


def account_name(user: str) -> str:
    """A user's name in etcd. The prefix keeps them apart from other users."""
    return f"vclust-{user}"


def tree(*parts: str) -> str:
    return "".join(quote(part, safe="") + "/" for part in parts)


def public(user: str) -> str:
    """The tree that one user writes, and all read."""
    return PUBLIC + tree(user)


def private(user: str, cluster: str | None = None) -> str:
    """The tree that only one user reads and writes, or one cluster's part of it."""
    return ROOT + tree("private", user, *(("clusters", cluster) if cluster else ()))


def ended(job_id: str) -> str:
    """The key of a job's result. Numbers are padded, so that the oldest come first."""
    return ENDED + (job_id.zfill(20) if job_id.isdigit() else job_id)


def claims(host: str, *kind: str) -> str:
    return GLOBAL + tree("hosts", host, *kind)


def status(user: str, job_id: str) -> str:
    return f"{public(user)}status/{job_id}"


def heartbeat(user: str, job_id: str) -> str:
    return f"{public(user)}heartbeats/{job_id}"
