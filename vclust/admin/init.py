"""`vclust admin init`: finds what a site lacks, and then supplies it."""

import os
import re
import secrets
import sysconfig
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import yaml
from msgspec import to_builtins

from ..batch.slurm import plugin
from ..config.batch import BatchSettings, parse_batch
from ..config.files import SITE_DIR, TRUE, Text, read_secret, read_text
from ..config.networks import load_networks
from ..config.site import BatchFile
from ..config.site_networks import NETWORKS_FILE, RESOURCES_FILE
from ..keystore import keys, values
from ..keystore.auth.accounts import READERS, Accounts, permission
from ..keystore.connection import Fault, Login
from ..keystore.faults import Rejected
from ..keystore.keys import ROOT_USER
from ..keystore.operations import delete, put, rpc, unchanged
from ..keystore.store import Store
from ..model.errors import Denied, Unreachable, UsageError
from ..privileged import users
from ..privileged.trust import BATCH_FILE, Trust, check_site
from ..privileged.users import ROOT_PASSWORD, USER_SECRET, root_login
from ..system import spawn
from ..system.files import write_atomically
from ..system.package import shipped
from . import etcd_releases

SUDOERS = Path("/etc/sudoers.d/vclust")
_SAMPLE_HELPER = "/opt/vclust/bin/vclust-setup"
_ANYONE = "ALL"
VXLAN_BY_DEFAULT = (
    "It is not encrypted, and needs nftables on the compute nodes. For the encrypted network, move "
    "`default: true` to a set with no networks."
)


class Options(NamedTuple):
    type: str | None
    settings: dict[str, Text]  # as in batch.yaml; those left out keep their present values
    root_password_file: str | None
    etcd_is_patched: bool


class Step(NamedTuple):
    description: str
    action: Callable[[], object] | None  # None if it is left to the admin
    content: str = ""  # of a file that is no secret


def initialise(options: Options, dry_run: bool, on_step: Callable[[Step], None]) -> None:
    """Set up a site. All is checked before anything is changed, and users are let in last."""
    if os.geteuid():
        raise UsageError("only root can set up a site.", "Run this with sudo.")
    trust = Trust()
    trust.check_code()
    trust.check(BATCH_FILE)
    batch, slurm = _configuration(options)
    site = BatchSettings.from_values(parse_batch(Path("the new batch.yaml"), _text(batch).encode()))
    check_site(trust, site)
    _check_readable(site)
    rules = list(_sudo_rules(site))
    for_slurm = list(_plugin(trust, site, slurm)) if slurm else []
    password = _root_password(options) if site.auth_type != "none" else None
    login = partial(root_login, password=password)
    with closing(users.connect(site, login)) as store:
        steps: list[Step] = []
        if password:
            steps += _accounts(site, store, password)
            steps += _check_releases(site, login, options.etcd_is_patched, batch)
        elif slurm and not read_secret(USER_SECRET):  # root seals its records of networks with it
            steps.append(_writing(USER_SECRET, secrets.token_hex(32) + "\n", 0o600))
        steps += _compaction(store, site.compaction)
        # The plugin is there before batch.yaml says so.
        for step in [*steps, *for_slurm, *_batch_file(batch), *rules]:
            on_step(step)
            if step.action and not dry_run:
                step.action()


def _install(path: Path, text: str | bytes, mode: int) -> None:
    if not path.parent.exists():
        path.parent.mkdir()
        path.parent.chmod(0o755)
    write_atomically(path, os.fsencode(text), mode=mode)


def _writing(path: Path, text: str, mode: int) -> Step:
    """The step that writes a file. A dry run shows its text, unless that is a secret."""
    return Step(f"write {path}", partial(_install, path, text, mode), "" if mode == 0o600 else text)


def _configuration(options: Options) -> tuple[BatchFile, plugin.Installation | None]:
    old = _parsed(read_text(BATCH_FILE))
    kind = options.type or old.type or "local"
    settings = old.settings | options.settings
    if not settings.get("etcd-servers"):
        raise UsageError("name the site's etcd with --etcd-servers.")
    if "etcd-ca-cert" in settings:
        settings.setdefault("etcd-protocol", "https")
    if not old.settings:
        settings.setdefault("etcd-auth-type", "password")
    settings.setdefault("setup-helper", f"{sysconfig.get_path('scripts')}/vclust-setup")
    slurm = None
    if kind == "slurm" and settings.setdefault("spank-plugin", "true") in TRUE:
        slurm = plugin.find_slurm()
        settings.setdefault("slurm-cluster", slurm.cluster)
    elif kind == "local":
        settings.pop("spank-plugin", None)
    return BatchFile(kind, settings), slurm


def _parsed(text: bytes | None) -> BatchFile:
    return parse_batch(BATCH_FILE, text, complete=False) if text else BatchFile()


def _text(batch: BatchFile) -> str:
    return yaml.safe_dump(to_builtins(batch), sort_keys=False)


def _batch_file(batch: BatchFile) -> Iterator[Step]:
    before = read_text(BATCH_FILE)
    if batch == _parsed(before):
        return
    if before:
        copy = BATCH_FILE.with_name("batch.yaml.old")
        keep = partial(write_atomically, copy, before, mode=0o644)
        yield Step(f"keep the present {BATCH_FILE} as {copy.name}", keep)
    yield _writing(BATCH_FILE, _text(batch), 0o644)


def _check_releases(
    site: BatchSettings, login: Login, is_patched: bool, batch: BatchFile
) -> Iterator[Step]:
    """Refuse an etcd with known advisories, or note in `batch` that the admin vouches for it."""
    patched, silent = list(site.etcd_patched), []
    for member in site.endpoints:
        try:
            release = etcd_releases.release_of(site, member, login)
        except Unreachable:
            silent.append(member)
            if len(silent) == len(site.endpoints):
                raise
            yield Step(f"{member} has not told its release. Run this again once it is up.", None)
            continue
        if (cause := etcd_releases.describe_fault(member, release)) and release not in patched:
            if not is_patched:
                raise UsageError(f"{cause}.", etcd_releases.UPGRADE)
            patched.append(release)
            batch.settings["etcd-patched"] = patched


def _plugin(trust: Trust, site: BatchSettings, slurm: plugin.Installation) -> Iterator[Step]:
    for path in (NETWORKS_FILE, RESOURCES_FILE):
        trust.check(path)
    if not NETWORKS_FILE.exists() and not RESOURCES_FILE.exists():
        for path in (NETWORKS_FILE, RESOURCES_FILE):
            yield _writing(path, shipped(f"etc/{path.name}").read_text(), 0o644)
    if load_networks(""):
        yield Step(f"the default set of {RESOURCES_FILE} is VXLAN. {VXLAN_BY_DEFAULT}", None)
    _check_helper(site)
    trust.check(shipped("spank"))
    trust.check(plugin.PLUGIN)
    built = plugin.build(slurm)
    if not plugin.PLUGIN.exists() or plugin.PLUGIN.read_bytes() != built:
        yield Step(
            f"build and install {plugin.PLUGIN}", partial(_install, plugin.PLUGIN, built, 0o644)
        )
    if slurm.is_configless:  # a file here would hide the site's, or be replaced by it
        if not plugin.is_loaded():
            text = (
                f"Slurm is configless. On its controller, add this line to {slurm.plugstack.name} "
                "beside slurm.conf, not to a file that it includes. Then run `scontrol "
                "reconfigure`, and restart every slurmd."
            )
            yield Step(text, None, plugin.plugstack_line(site.setup_helper or ""))
        return
    present = os.fsdecode(read_text(slurm.plugstack) or b"")
    path, text = plugin.plugstack_entry(slurm, site.setup_helper or "", present)
    if os.fsencode(text) != read_text(path):
        install = partial(_install, path.resolve(), text, 0o644)
        yield Step(f"write {path}; then restart every slurmd", install, text)


def _check_helper(site: BatchSettings) -> None:
    path = site.setup_helper or ""
    if not re.fullmatch(r"[\w/.+-]+", path, re.ASCII) or not os.access(path, os.X_OK):
        raise UsageError(f"{path} must be a program, with a path of plain characters.")


def _check_readable(site: BatchSettings) -> None:
    """Check that users can read the certificates, since each user's own vclust speaks to etcd."""
    for name in filter(None, (site.ca_cert, site.client_cert, site.client_key)):
        path = Path(name).resolve()
        if not path.is_file():
            raise UsageError(f"there is no file {name}.", "Put it there, or name another.")
        for step, bit in [(path, 0o4), *((parent, 0o1) for parent in path.parents)]:
            found = step.stat()
            if not found.st_mode & (bit | (bit << 3 if found.st_gid else 0)):
                raise UsageError(
                    f"users must be able to read {name}, and {step} is closed to them."
                )


def _root_password(options: Options) -> str:
    if options.root_password_file:
        if password := read_secret(Path(options.root_password_file)):
            return password
        raise UsageError(f"{options.root_password_file} is missing or empty.")
    return read_secret(ROOT_PASSWORD) or secrets.token_hex(32)


def _accounts(site: BatchSettings, store: Store, password: str) -> Iterator[Step]:
    accounts = Accounts(store.connection)
    is_open = False  # to a client that gives no password
    with closing(users.connect(site, None)) as anonymous, suppress(Rejected):
        anonymous.read(keys.ROOT)
        is_open = True
    try:
        root_roles = accounts.roles_of(ROOT_USER)
    except Denied:
        raise Denied(
            f"etcd already has authentication, and not with a password in {ROOT_PASSWORD}.",
            f"Copy {SITE_DIR} from the host where you first ran this, or give "
            "--root-password-file.",
        ) from None
    if is_open and store.connection.token:
        raise UsageError(
            "etcd lets a client in without a password, by the name in its certificate.",
            "Use a client certificate whose common name is no etcd user.",
        )
    readable = [keys.GLOBAL, keys.PUBLIC]
    role = accounts.call("RoleGet", rpc.AuthRoleGetRequest(role=READERS), Fault.NOT_FOUND)
    has_readers = role is not None and all(permission(it, False) in role.perm for it in readable)
    if read_secret(ROOT_PASSWORD) != password:
        yield _writing(ROOT_PASSWORD, password + "\n", 0o600)
    if not read_secret(USER_SECRET):
        if has_readers:
            raise UsageError(
                "this etcd is set up already.", f"Copy {SITE_DIR} from one of its hosts."
            )
        yield _writing(USER_SECRET, secrets.token_hex(32) + "\n", 0o600)
    if ROOT_USER not in (root_roles or ()):
        yield Step("add etcd's role root", partial(accounts.add_role, ROOT_USER, [], False))
        yield Step(
            "add etcd's user root", partial(accounts.add_user, ROOT_USER, password, [ROOT_USER])
        )
    if is_open and root_roles is not None:
        yield Step(
            "set the password of etcd's user root",
            partial(accounts.set_password, ROOT_USER, password),
        )
    if not has_readers:
        yield Step(
            f"add etcd's role {READERS}", partial(accounts.add_role, READERS, readable, False)
        )
    if is_open:
        enable = partial(accounts.call, "AuthEnable", rpc.AuthEnableRequest())
        yield Step("turn on etcd's authentication, for all its clients", enable)


def _compaction(store: Store, wanted: bool) -> list[Step]:
    found = store.read(keys.COMPACTION)
    if bool(found) == wanted:
        return []
    if found:
        stop = partial(store.transact, [delete(keys.COMPACTION)])
        return [Step("stop compacting etcd's history", stop)]
    write = put(keys.COMPACTION, values.encode(values.Compaction(time.time())))
    action = partial(store.transact, [write], [unchanged(keys.COMPACTION, 0)])
    return [Step("have the helper compact etcd's history every hour", action)]


def _sudo_rules(site: BatchSettings) -> Iterator[Step]:
    present = (read_text(SUDOERS) or b"").decode(errors="replace")
    if site.type != "local" or not site.setup_helper:
        if _SAMPLE_HELPER.rpartition("/")[2] in present:
            yield Step(f"remove {SUDOERS}", SUDOERS.unlink)
        return
    _check_helper(site)
    who = f"%{site.sudo_group}" if site.sudo_group else _ANYONE
    text = shipped("etc/sudoers").read_text().replace(_SAMPLE_HELPER, site.setup_helper)
    text = text.replace(f"\n{_ANYONE} ALL =", f"\n{who} ALL =")
    visudo = next(filter(os.path.exists, ("/usr/sbin/visudo", "/sbin/visudo")), None)
    if not visudo or not SUDOERS.parent.is_dir():
        raise UsageError(f"the helper needs sudo, with {SUDOERS.parent}.", "Install it first.")
    spawn.run([visudo, "--check", "--file", "-"], feed=text.encode())
    if text != present:
        yield _writing(SUDOERS, text, 0o440)
