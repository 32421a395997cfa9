"""The instructions that only change how later steps and the image's commands run."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from ...model.container import ContainerConfig, Healthcheck
from ...model.errors import UsageError
from ...model.service import parse_signal
from ...model.text import quoted
from .dockerfile import Instruction, instructions

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_DURATION = r"([0-9]{1,12}\.?[0-9]*|\.[0-9]+)(ns|us|µs|ms|s|m|h)"
_PORTS = r"(?:.*:)?([0-9]{1,5})(?:-([0-9]{1,5}))?(?:/(tcp|udp|sctp))?"
_MAX_VARIABLES = 1 << 20  # characters, of all together


@dataclass
class Scope:
    """What a stage's instructions have set so far."""

    config: ContainerConfig
    arguments: dict[str, str] = field(default_factory=dict)  # those that ARG has declared
    has_own_cmd: bool = False

    @property
    def variables(self) -> dict[str, str]:
        return self.arguments | dict(entry.partition("=")[::2] for entry in self.config.env)

    @property
    def shell(self) -> tuple[str, ...]:
        return self.config.shell or ("/bin/sh", "-c")

    def path(self, text: str) -> str:
        """An absolute path, for one that may be relative to the working directory."""
        whole = posixpath.join("/", self.config.workdir, text)
        return "/" + posixpath.normpath(whole).lstrip("/")

    def apply(self, it: Instruction) -> None:
        self.config = replace(self.config, **self._changes(it))
        self.has_own_cmd |= it.name == "CMD"

    def _changes(self, it: Instruction) -> dict[str, object]:
        config, variables = self.config, self.variables
        match it.name:
            case "ENV":
                env = dict(entry.partition("=")[::2] for entry in config.env)
                env |= _pairs(it, variables)
                check_size(env)
                return {"env": tuple(f"{name}={value}" for name, value in env.items())}
            case "LABEL":
                labels = dict(config.labels) | dict(_pairs(it, variables))
                return {"labels": tuple(sorted(labels.items()))}
            case "CMD":
                return {"cmd": self._command(it)}
            case "ENTRYPOINT":
                cmd = config.cmd if self.has_own_cmd else ()
                return {"entrypoint": self._command(it), "cmd": cmd}
            case "SHELL" if not it.is_json:
                raise UsageError("SHELL takes a list.", 'Write it as in SHELL ["bash", "-c"].')
            case "SHELL":
                return {"shell": tuple(it.words)}
            case "USER":
                return {"user": it.expand(it.words[0], variables)}
            case "WORKDIR":
                return {"workdir": self.path(it.expand(it.words[0], variables))}
            case "STOPSIGNAL":
                parse_signal(text := it.expand(it.words[0], variables))
                return {"stop_signal": text}
            case "HEALTHCHECK":
                return {"healthcheck": _healthcheck(it)}
            case "VOLUME":
                if not all(paths := [it.expand(word, variables) for word in it.words]):
                    raise UsageError("a VOLUME's path is empty.")
                return {"volumes": tuple(sorted({*config.volumes, *paths}))}
            case "EXPOSE":
                words = (one for word in it.words for one in it.split(word, variables))
                ports = {port for word in words for port in _ports(word)}
                return {"exposed": tuple(sorted({*config.exposed, *ports}))}
            case "ONBUILD":
                return {"on_build": (*config.on_build, _trigger(it))}
        return {}  # MAINTAINER

    def _command(self, it: Instruction) -> tuple[str, ...]:
        return tuple(it.words) if it.is_json or not it.words else (*self.shell, *it.words)


def check_size(variables: Mapping[str, str]) -> None:
    if sum(map(len, variables.values())) > _MAX_VARIABLES:
        raise UsageError(f"the variables are past the limit of {_MAX_VARIABLES >> 20} MiB.")


def _pairs(it: Instruction, variables: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for name, value in zip(it.words[::3], it.words[1::3], strict=True):
        if not (name := it.expand(name, variables)):
            raise UsageError(f"a name in {it.name} is empty.")
        yield name, it.expand(value, variables)


def _ports(text: str) -> list[str]:
    found = re.fullmatch(_PORTS, text.lower())
    if not found or not int(found[1]) <= int(found[2] or found[1]) < 1 << 16:
        raise UsageError(f"{quoted(text)} is not a port.", "Write 80, 53/udp or 8000-8009.")
    numbers = range(int(found[1]), int(found[2] or found[1]) + 1)
    return [f"{number}/{found[3] or 'tcp'}" for number in numbers]


def _healthcheck(it: Instruction) -> Healthcheck:
    kind, *words = it.words
    if kind.upper() == "NONE" and not words:
        return Healthcheck(("NONE",))
    if kind.upper() != "CMD" or not words:
        raise UsageError("write HEALTHCHECK CMD COMMAND, or HEALTHCHECK NONE.")
    if not re.fullmatch("[0-9]{1,9}", retries := it.flag("retries") or "0"):
        raise UsageError(f"--retries takes a count, not {quoted(retries)}.")
    names = ("interval", "timeout", "start-period", "start-interval")
    interval, timeout, *start = (_seconds(it.flag(name)) for name in names)
    test = ("CMD" if it.is_json else "CMD-SHELL", *words)
    return Healthcheck(test, interval, timeout, int(retries), *start)


def _seconds(text: str) -> float:
    if re.sub(_DURATION, "", text) and text != "0":
        raise UsageError(f"{quoted(text)} is not a duration.", "Write 30s, 1m30s or 500ms.")
    return float(sum(float(count) * _SECONDS[unit] for count, unit in re.findall(_DURATION, text)))


def _trigger(it: Instruction) -> str:
    text = it.text[len("ONBUILD") :].strip()
    names = [inner.name for inner in instructions(text, "ONBUILD", is_trigger=True)]
    if not names or names[0] in ("ONBUILD", "FROM", "MAINTAINER"):
        raise UsageError("ONBUILD needs an instruction other than ONBUILD, FROM and MAINTAINER.")
    return text
