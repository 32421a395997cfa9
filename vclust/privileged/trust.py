"""Root depends only on code, configuration and surroundings that no user could have chosen."""

import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

from ..config.files import SITE_DIR, read_text
from ..config.site import BatchFile, SiteSettings, check_setting, check_together
from ..config.site_networks import NETWORKS_FILE, RESOURCES_FILE, Resources, read_resources
from ..model.errors import Denied, UsageError
from ..system.package import PACKAGE, shipped

BATCH_FILE = SITE_DIR / "batch.yaml"
_MAX_LINKS = 40


def become_independent() -> None:
    """Drop the environment, the directory and the umask that this process was started with."""
    if os.getuid() or os.geteuid():
        raise Denied("only root runs this; vclust calls it through sudo.")
    os.environ.clear()
    os.chdir("/")
    os.umask(0o022)


class Trust:
    def __init__(self) -> None:
        self._checked: set[str] = set()

    def check(self, path: Path | str) -> None:
        """Refuse a path that a user could change or create, through any directory or link."""
        here, links = "/", 0
        pending = list(reversed(Path(os.getcwd(), path).parts[1:]))
        self._check_one(here, is_last=False)
        while pending:
            step = os.path.normpath(os.path.join(here, pending.pop()))
            if step in self._checked and pending:
                here = step
            elif not os.path.lexists(step):
                break
            elif stat.S_ISLNK(self._check_one(step, is_last=False).st_mode):
                target, links = Path(os.readlink(step)), links + 1
                if links > _MAX_LINKS:
                    raise UsageError(f"{path} is a loop of links.")
                pending += reversed(target.parts)
            else:
                self._checked.add(here := step)
        self._check_one(here, is_last=True)

    def check_code(self) -> None:
        """Check what has been imported, and every place that more could come from."""
        for path in dict.fromkeys(_code_paths()):
            self.check(path)

    @staticmethod
    def _check_one(path: str, is_last: bool) -> os.stat_result:
        found = os.lstat(path)
        # Nobody can replace root's entries in a sticky directory, though they can add their own.
        harmless = stat.S_ISLNK(found.st_mode) or (
            found.st_mode & stat.S_ISVTX and stat.S_ISDIR(found.st_mode) and not is_last
        )
        if found.st_uid != 0:
            fault = f"belongs to uid {found.st_uid}"
        elif found.st_mode & 0o022 and not harmless:
            fault = f"has mode {stat.S_IMODE(found.st_mode):o}"
        else:
            return found
        raise UsageError(
            f"{path} {fault}, so a user could change what root runs.",
            "vclust and its configuration must be root's, and writable by root alone.",
        )


def _code_paths() -> Iterator[str]:
    yield from (sys.executable, f"{sys.prefix}/pyvenv.cfg", str(shipped("schemas")))
    for entry in sys.path:
        yield entry
        if os.path.isdir(entry) and entry.endswith("-packages"):
            yield from (found.path for found in os.scandir(entry))
    for top in (PACKAGE, shipped("schemas")):
        for parent, _, names in os.walk(top):
            yield from (parent, *(os.path.join(parent, name) for name in names))
    for module in list(sys.modules.values()):
        for attribute in ("__file__", "__cached__"):
            if isinstance(path := vars(module).get(attribute), str) and os.path.isabs(path):
                yield path


def load_site(trust: Trust) -> SiteSettings:
    """Read the site's batch.yaml: never the caller's own, and nothing from the environment."""
    from ..config.strict import parse_strictly

    trust.check(BATCH_FILE)
    text = read_text(BATCH_FILE) or b""
    file = parse_strictly(BATCH_FILE, text, "batch", BatchFile, check_setting, check_together)
    site = SiteSettings.from_values(file)
    if not site.endpoints:
        raise UsageError(f"{BATCH_FILE} names no etcd.", "Run: vclust admin init")
    check_site(trust, site)
    return site


def load_resources(trust: Trust, resource_set: str) -> Resources:
    from ..config.strict import parse_strictly

    for path in (NETWORKS_FILE, RESOURCES_FILE):
        trust.check(path)
    return read_resources(resource_set, parse_strictly, SITE_DIR)


def check_site(trust: Trust, site: SiteSettings) -> None:
    for path in (site.ca_cert, site.client_cert, site.client_key, site.setup_helper):
        if path:
            trust.check(path)
