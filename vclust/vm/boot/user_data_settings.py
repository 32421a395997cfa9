"""What user-data asks of cloud-init that vclust must go along with: names, account, mounts."""

import email
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import yaml

from ...config.document import compose
from ...model.errors import UsageError
from .seed import merged_user_data

_MAX_UNPACKED = 16 << 20
_HOST_NAME = re.compile(r"(?=.{1,253}$)[A-Za-z0-9][A-Za-z0-9-]{0,62}(\.[A-Za-z0-9-]{1,63})*")
_MOUNTING_KEYS = ("mounts", "bootcmd", "runcmd", "write_files")


class CloudSettings:
    """The settings in all parts of some user-data."""

    def __init__(self, data: bytes) -> None:
        self._settings: dict[str, str] = {}
        self._users: list[dict[str, str]] = []
        self._commands: list[list[str]] = []  # the words of each, and of each line of an fstab
        for text in _parts(data):
            if text.startswith("#cloud-config") or "\n#cloud-config" in text[:40]:
                self._read_config(text)
            else:
                self._commands += _commands(text)

    @property
    def host_names(self) -> tuple[str, ...]:
        """The names that cloud-init takes from `hostname` and `fqdn`, the host name first."""
        name, full = (self._settings.get(key, "") for key in ("hostname", "fqdn"))
        if not full and "." in name:
            name, full = "", name
        names = [name or full.partition(".")[0], full]
        if self._is_on("prefer_fqdn_over_hostname"):
            names.reverse()
        is_kept = self._is_on("preserve_hostname")
        return () if is_kept else tuple(dict.fromkeys(filter(_HOST_NAME.fullmatch, names)))

    def account(self, name: str) -> tuple[str, ...]:
        """That user's shell and groups, which cloud-init does not set if the account exists."""
        for user in (it for it in self._users if it.get("name") == name):
            return user.get("shell", ""), *re.findall(r"\w[\w.-]*", user.get("groups", ""))
        return ()

    def mounts(self, tag: str) -> bool:
        """Whether the user-data mounts that share through 9p."""
        mounting = [it for it in self._commands if {"9p", "-t9p", "--types=9p"} & set(it)]
        if any("$" in word for words in mounting for word in words):  # its tag may be a variable
            mounting = self._commands
        return any(tag in it for it in mounting) or any(
            f"What={tag}" in it for it in self._commands
        )

    def _is_on(self, key: str) -> bool:
        return self._settings.get(key, "").lower() in ("true", "yes", "on")

    def _read_config(self, text: str) -> None:
        with suppress(UsageError):  # such as a Jinja template
            root = compose(Path("user-data"), text.encode())
            for key, value in root.value if isinstance(root, yaml.MappingNode) else ():
                if isinstance(key, yaml.ScalarNode) and isinstance(value, yaml.ScalarNode):
                    self._settings[key.value] = "" if value.tag.endswith(":null") else value.value
                elif key.value == "users" and isinstance(value, yaml.SequenceNode):
                    self._users += map(_fields, {id(it): it for it in value.value}.values())
                elif key.value in _MOUNTING_KEYS and isinstance(value, yaml.SequenceNode):
                    for item in {id(it): it for it in value.value}.values():
                        self._read_item(item)

    def _read_item(self, item: yaml.Node) -> None:
        """Note the commands in a line of shell, a list of words, or a file to write."""
        nodes = [item] if isinstance(item, yaml.ScalarNode) else item.value
        if isinstance(item, yaml.MappingNode):
            nodes = [value for key, value in item.value if key.value == "content"]
        words = [node.value for node in nodes if isinstance(node, yaml.ScalarNode)]
        self._commands += _commands(" ".join(words))


def _fields(node: yaml.Node) -> dict[str, str]:
    """The fields of a mapping that are text, or a list of it."""
    found = {}
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        items = value.value if isinstance(value, yaml.SequenceNode) else [value]
        if isinstance(key, yaml.ScalarNode):
            found[key.value] = ",".join(it.value for it in items if isinstance(it, yaml.ScalarNode))
    return found


def _parts(data: bytes) -> Iterator[str]:
    for part in email.message_from_bytes(merged_user_data(data)).walk():
        content = part.get_payload(decode=True)
        if isinstance(content, bytes) and not (part.get_filename() or "").startswith("vclust-"):
            with suppress(zlib.error):
                content = zlib.decompressobj(31).decompress(content, _MAX_UNPACKED)
            is_config = part.get_content_type() == "text/cloud-config"
            yield ("#cloud-config\n" if is_config else "") + content.decode(errors="replace")


def _commands(script: str) -> list[list[str]]:
    lines = (it for it in script.replace("\\\n", " ").splitlines() if it.lstrip()[:1] != "#")
    commands = (command for line in lines for command in re.split(r"[;&|]", line))
    return [re.split(r"""[\s'"()]+|(?<!What)(?<!types)=""", it) for it in commands]
