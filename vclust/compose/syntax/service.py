"""The keys of a service: those that are honoured, accepted and refused."""

import re
from typing import get_args

from ...model.definition import NAME
from ...model.errors import UsageError
from ...model.stack.project import Condition, Restart
from ...model.text import quoted
from ..nodes import Node
from . import mounts
from .build import BUILD, OWN_VM, isolation, local_path, platform
from .commands import command, health_test
from .deploy import DEPLOY, NO_DEVICES, pids, replicas
from .forms import (
    Form,
    choice,
    listed,
    matching,
    named,
    only,
    pairs,
    record,
    refused,
    scalar,
    text,
    warned,
    whole,
)
from .mounts import labels
from .networks import ATTACHMENT, OWN_CARDS, extra_hosts
from .ports import exposed, ports
from .scalars import (
    address_or_empty,
    amount,
    duration,
    flag,
    host_name,
    host_path,
    integer,
    setting,
    size,
    stop_signal,
)

_LIMITS = "as core cpu data fsize locks memlock msgqueue nice nofile nproc rss rtprio rttime"
_LIMITS += " sigpending stack"
_VM_SIZE = "a VM has whole CPUs. Use `cpus`"
_ALONE = "the service has its VM's CPUs and memory to itself"
_NO_HOOKS = "there are no hooks. Use `depends_on`, or the command"
_ROOT = "root keeps all its powers, within its VM"
NO_MODELS = "there is no model runner"


@scalar
def _restart(word: str) -> Restart:
    if word in ("", "no", "always", "unless-stopped"):
        return Restart("no" if word in ("", "no") else "always")
    if found := re.fullmatch("on-failure(?::([0-9]{1,9}))?", word):
        return Restart("on-failure", int(found[1] or 0))
    hint = "Write no, always, unless-stopped, on-failure or on-failure:COUNT."
    raise UsageError(f"{quoted(word)} is unknown.", hint)


def _ulimit(node: Node) -> Node:
    limit = integer(-1)
    if not isinstance(node.value, dict):
        return node.having(dict.fromkeys(("soft", "hard"), limit(node.having(node.value, tag=""))))
    node = record({"soft": limit, "hard": limit}, required=("soft", "hard"))(node)
    soft, hard = node.get("soft", 0), node.get("hard", -1)
    if hard != -1 and not 0 <= soft <= hard:
        raise UsageError("the soft limit is above the hard one.")
    return node


def _sysctls(node: Node) -> Node:
    found = pairs(setting)(node).value
    for name, child in found.items():
        if child.fault or child.tag == "!reset":
            continue
        if child.value is None or not re.fullmatch(r"[\w-]+([./][\w-]+)+", name, re.ASCII):
            found[name] = child.failing("write a name and a value, as in net.core.somaxconn=1024.")
    return node.having(found)


def _own_keys(node: Node) -> Node:
    """vclust's extension, within which an `x-` key is as unknown as any other."""
    found = record({"template": matching(NAME, "a template's name")})(node).value
    unknown = "there is no such key. Choose from: template."
    return node.having(
        {key: it.failing(unknown) if key.startswith("x-") else it for key, it in found.items()}
    )


def _security_option(node: Node) -> Node:
    loosening = r"(seccomp|apparmor|systempaths)[:=]unconfined|label[:=]disable"
    if re.fullmatch(rf"{loosening}|no-new-privileges[:=]false", text(node).value):
        return node
    known = r"no-new-privileges([:=]true)?|(seccomp|apparmor|label|writable-cgroups)[:=].+"
    form = matching(known, "a security option")
    return warned(form, "the VM confines the service, and nothing within it does")(node)


def _volumes_from(node: Node) -> Node:
    if text(node).value.startswith("container:"):
        raise UsageError("it cannot be honoured: there are no containers outside the project.")
    return matching(r"[\w.-]+(:r[ow])?", "SERVICE or SERVICE:ro")(node)


def _dependency(node: Node) -> Node:
    conditions = get_args(Condition)
    return record({"condition": choice(*conditions), "required": flag, "restart": flag})(node)


def _depends_on(node: Node) -> Node:
    """The short syntax says both defaults, and so undoes what an earlier file has said."""
    result = named(_dependency, may_be_list=True)(node)
    if isinstance(node.value, dict):
        return result
    found = result.value.items()
    return result.having({name: it.having(it.value, is_whole=True) for name, it in found})


_HOOK = {"command": command, "user": text, "privileged": flag, "working_dir": text}
_WATCH: dict[str, Form] = {
    **dict.fromkeys(("path", "action", "target"), text),
    **dict.fromkeys(("ignore", "include"), listed(text, may_be_single=True)),
    "exec": record(_HOOK, environment=labels),
    "initial_sync": flag,
}
_ENV_FILE = {"path": host_path, "required": flag, "format": choice("", "raw")}
HONOURED: dict[str, Form] = {
    "image": matching(r"\S*", "an image's name"),
    "build": record(BUILD, short="context"),
    "pull_policy": only(
        ("", "always", "never", "missing", "build"),
        "there are always, never, missing and build",
        scalar(lambda word: "missing" if word == "if_not_present" else word),
    ),
    "x-vclust": _own_keys,
    "extends": record({"service": text, "file": local_path}, "service", required=("service",)),
    "profiles": listed(matching(r"|[A-Za-z0-9][\w.-]*", "a profile's name")),
    "command": command,
    "entrypoint": command,
    "environment": pairs(setting, inherits=True),
    "env_file": listed(
        record(_ENV_FILE, "path", required=("path",)), lambda it: it.get("path"), may_be_single=True
    ),
    "working_dir": matching(r"|/.*", "an absolute path"),
    "user": matching(r"[^\s:]*(:[^\s:]*)?", "USER or USER:GROUP"),
    "group_add": listed(matching(r"[^\s:]+", "a group")),
    "tty": flag,
    "stdin_open": flag,
    "hostname": matching(r"|\w[\w.-]{0,63}", "a host name of up to 64 letters, digits, . _ and -"),
    "domainname": host_name,
    "container_name": host_name,
    "depends_on": _depends_on,
    "links": listed(matching(r"[\w.-]+(:\w[\w.-]{0,252})?", "SERVICE or SERVICE:ALIAS")),
    "healthcheck": record(
        dict.fromkeys(("interval", "timeout", "start_period", "start_interval"), duration),
        test=health_test,
        retries=integer(0, 10**9),
        disable=flag,
    ),
    "restart": _restart,
    "stop_signal": stop_signal,
    "stop_grace_period": duration,
    "volumes": mounts.mounts,
    "volumes_from": listed(_volumes_from),
    "tmpfs": mounts.tmpfs,
    "shm_size": size,
    "secrets": mounts.given_files("/run/secrets"),
    "configs": mounts.given_files("/"),
    "read_only": flag,
    "networks": named(record(ATTACHMENT), may_be_list=True),
    "network_mode": only(("", "none", "bridge"), f"{OWN_VM}. Use `networks` and `ports`"),
    "ports": ports,
    "extra_hosts": extra_hosts,
    "dns": listed(address_or_empty, may_be_single=True),
    "dns_search": listed(matching(r"[\w.-]{0,253}", "a domain"), may_be_single=True),
    "dns_opt": listed(matching(r"[\w-]+(:[0-9]+)?", "an option of resolv.conf")),
    "sysctls": _sysctls,
    "ulimits": record(dict.fromkeys(_LIMITS.split(), whole(_ulimit))),
    "scale": replicas,
    "cpus": amount,
    "mem_limit": size,
    "mem_reservation": size,
    "deploy": record(DEPLOY),
}
ACCEPTED: dict[str, Form] = {
    **dict.fromkeys(("privileged", "init", "attach"), flag),
    **dict.fromkeys(("labels", "annotations"), labels),
    "label_file": listed(host_path, may_be_single=True),
    "cap_add": listed(matching(r"\w+", "a capability")),
    "device_cgroup_rules": listed(text),
    "expose": listed(exposed),
    "platform": platform,
    "runtime": only(("", "runc", "crun"), OWN_VM),
    "isolation": isolation,
    "cgroup": only(("", "private"), OWN_VM),
    "ipc": only(("", "private", "shareable"), f"{OWN_VM}. For shared memory, use `shm_size`"),
    "userns_mode": only(("", "host"), "users are not mapped within a VM"),
    "use_api_socket": only((False,), "there is no Docker engine", flag),
    "logging": record(
        {
            "driver": only(("", "json-file", "local"), "output goes to the job's logs"),
            "options": warned(labels, "output goes to the job's logs"),
        }
    ),
    "develop": record({"watch": listed(record(_WATCH), lambda _: object())}),
    # With a warning
    "security_opt": listed(_security_option),
    "cap_drop": warned(listed(matching(r"\w+", "a capability")), _ROOT),
    "pids_limit": pids,
    "cpu_shares": warned(integer(), _ALONE),
    "oom_score_adj": warned(integer(-1000, 1000), _ALONE),
    "oom_kill_disable": warned(flag, _ALONE),
    "mem_swappiness": warned(integer(0, 100), "a VM has no swap"),
    "memswap_limit": warned(lambda it: it if it.value == "-1" else size(it), "a VM has no swap"),
}
REFUSED: dict[str, Form] = {
    **dict.fromkeys(("devices", "gpus"), refused(NO_DEVICES)),
    **dict.fromkeys(("pid", "uts", "cgroup_parent"), refused(OWN_VM)),
    **dict.fromkeys(("cpuset", "cpu_count", "cpu_percent", "cpu_period"), refused(_VM_SIZE)),
    **dict.fromkeys(("cpu_quota", "cpu_rt_period", "cpu_rt_runtime"), refused(_VM_SIZE)),
    **dict.fromkeys(("blkio_config", "storage_opt"), refused("a VM's disk has no such setting")),
    **dict.fromkeys(("pre_start", "post_start", "pre_stop"), refused(_NO_HOOKS)),
    "mac_address": refused(OWN_CARDS),
    "external_links": refused("there are no containers outside the project"),
    "credential_spec": refused("it is for Windows"),
    "provider": refused("there are no Compose plugins"),
    "models": refused(NO_MODELS),
    "pull_refresh_after": refused("images are not pulled by age"),
}
_service = record(HONOURED | ACCEPTED | REFUSED)


def service(node: Node) -> Node:
    """A null command undoes an earlier file's, where any other null leaves the value as it is."""
    found = _service(node).value
    for key in found.keys() & {"command", "entrypoint"}:
        found[key] = found[key].having(found[key].value, is_whole=True)
    return node.having(found)
