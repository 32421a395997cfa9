"""What batch.yaml says of Grid Engine or PBS."""

import re
import shlex
from collections.abc import Collection, Mapping

from msgspec import Struct

from ..model.errors import UsageError, nearest
from ..model.text import quoted
from .files import Text, absolute_path

LAUNCHERS = {
    "ssh": "ssh -T -a -x -o BatchMode=yes -o ConnectTimeout=30 %{host} %{command}",
    "qrsh": "qrsh -inherit -nostdin %{host} %{command}",
    "pbsdsh": "pbsdsh -n %{index} --",
    "aprun": "aprun -q -b -n 1 -cc none -L %{number}",
}
_OF_A_HOST = ("host", "index", "number", "slots", "command")
_OF_A_JOB = ("vms", "cpus", "slots", "hosts", "slots-per-host", "memory", "memory-per-slot")
_PLACEHOLDER = re.compile(r"%\{([^{}]*)\}")


class GridSettings(Struct, frozen=True):
    queue: str = ""
    native_specification: str = ""
    parallel_environment: str = ""
    launcher: str = "ssh"
    drmaa_library: str = ""

    @classmethod
    def from_values(cls, values: Mapping[str, Text]) -> "GridSettings":
        found = {key: read(str(values[key])) for key, read in READERS.items() if key in values}
        return cls(**{key.replace("-", "_"): value for key, value in found.items()})

    @property
    def launcher_words(self) -> list[str]:
        return shlex.split(LAUNCHERS.get(self.launcher, self.launcher))


def fill(template: str, values: Mapping[str, object]) -> str:
    return _PLACEHOLDER.sub(lambda match: str(values[match[1]]), template)


def read_word(text: str) -> str:
    """Check a queue or an account. DRMAA takes all options as one string, so it is one word."""
    if not re.fullmatch(r"[\w@*][\w@*.,:/+-]{0,511}", text, re.ASCII):
        raise UsageError(f"{quoted(text)} is not a name.", "Use letters, digits and @*.,:/+-_")
    return text


def read_options(text: str) -> str:
    """Check options in qsub's own words, and put them on one line."""
    text = re.sub(r"\s*[\r\n]\s*|\t", " ", text.strip())
    words = _words(text, _OF_A_JOB)
    if words and not words[0].startswith("-"):
        raise UsageError(f"{quoted(text)} does not begin with an option of qsub, such as -l.")
    if arrays := {"-t", "-J"} & set(words):
        raise UsageError(
            f"{arrays.pop()} makes an array, and vclust submits one cluster.",
            "Submit the array with qsub, and run `vclust alloc` in its script.",
        )
    return text


def read_parallel_environment(text: str) -> str:
    """The options that ask for a job's slots. A bare name is one of Grid Engine's environments."""
    is_name = re.fullmatch(r"[^\s-]\S*", text)
    return f"-pe {read_word(text)} %{{slots}}" if is_name else read_options(text)


def _read_launcher(text: str) -> str:
    if text not in LAUNCHERS and len(_words(text, _OF_A_HOST)) < 2:
        raise UsageError(f"{quoted(text)} is unknown.", nearest(text[:80], LAUNCHERS))
    if text not in LAUNCHERS and not {"host", "index", "number"} & set(_PLACEHOLDER.findall(text)):
        raise UsageError(
            "it does not say where to run.", "Put %{host}, %{index} or %{number} in it."
        )
    return text


def _words(text: str, placeholders: Collection[str]) -> list[str]:
    for name in _PLACEHOLDER.findall(text):
        if name not in placeholders:
            raise UsageError(
                f"there is no placeholder {quoted(name)}.", nearest(name, placeholders)
            )
    if bare := re.search(rf"(?<!%)\{{({'|'.join(placeholders)})\}}", text):
        raise UsageError(f"write the placeholder {bare[0]} as %{bare[0]}.")
    if not all(c.isprintable() or c in "\t\n" for c in text):
        raise UsageError(f"{quoted(text)} has a character that cannot be printed.")
    try:
        return shlex.split(text)
    except ValueError:
        raise UsageError(f"{quoted(text)} has a quote or a backslash that is left open.") from None


READERS = {
    "queue": read_word,
    "native-specification": read_options,
    "parallel-environment": read_parallel_environment,
    "launcher": _read_launcher,
    "drmaa-library": absolute_path,
}
