"""Reads a Dockerfile into its stages. BuildKit's rules of syntax come from a port of its parser."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from e2b_dockerfile_utils import (
    DockerfileHeredoc,
    DockerfileSyntaxError,
    ShellLex,
    chomp_heredoc_content,
    parse_dockerfile_ast,
)

from ...config.encoding import decode, read_file
from ...model.errors import UsageError, nearest
from ...model.report import blamed_on
from ...model.text import printable, quoted

MAX_SIZE = 1 << 20
_FLAGS = {
    "FROM": ("platform",),
    "RUN": ("mount", "network", "security", "device"),
    "COPY": ("from", "chown", "chmod", "link", "parents", "exclude"),
    "ADD": ("chown", "chmod", "link", "exclude", "unpack", "checksum", "keep-git-dir"),
    "HEALTHCHECK": ("interval", "timeout", "start-period", "start-interval", "retries"),
}
_REPEATABLE = ("mount", "exclude", "device")
_SWITCHES = ("link", "parents", "unpack", "keep-git-dir")
_SYNTAX = r"(?i)\A(?:[ \t]*# *\w+ *=.*\n)*?[ \t]*# *syntax *= *(\S+)"
_DOCKER_SYNTAX = r"(.*/)?docker/dockerfile(-upstream)?([:@].*)?"


class Instruction(NamedTuple):
    name: str
    words: list[str]
    flags: dict[str, list[str]]
    is_json: bool
    heredocs: list[DockerfileHeredoc]
    text: str  # its first line, with those that continue it
    place: str  # FILE:LINE
    escape: str

    def flag(self, name: str) -> str:
        return self.flags.get(name, [""])[0]

    def expand(self, word: str, variables: Mapping[str, str], has_quotes: bool = True) -> str:
        with _lexing():
            return self._lexer(variables, has_quotes).process_word(word)

    def split(self, word: str, variables: Mapping[str, str]) -> list[str]:
        """As `expand`, but a variable's value may be several words."""
        with _lexing():
            return self._lexer(variables, True).process_words(word)

    def _lexer(self, variables: Mapping[str, str], has_quotes: bool) -> ShellLex:
        return ShellLex(
            self.escape, skip_process_quotes=not has_quotes, env=variables, skip_unset_env=False
        )


class StageText(NamedTuple):
    start: Instruction  # its FROM
    name: str
    instructions: list[Instruction]


class Dockerfile(NamedTuple):
    arguments: list[Instruction]  # those before the first FROM
    stages: list[StageText]


def read_text(path: str | int, name: str) -> str:
    try:
        return decode(read_file(path, name, MAX_SIZE))
    except ValueError as error:
        raise UsageError(f"{name} {error}.") from None


def parse(text: str, name: str) -> Dockerfile:
    if (syntax := re.match(_SYNTAX, text)) and not re.fullmatch(_DOCKER_SYNTAX, syntax[1]):
        line = syntax[0].count("\n") + 1
        raise UsageError(f"{name}:{line}: vclust cannot run the frontend {quoted(syntax[1])}.")
    found = Dockerfile([], [])
    for it in instructions(text, name):
        with blamed_on(it.place):
            if it.name == "FROM":
                found.stages.append(StageText(it, _stage_name(it, found.stages), []))
            elif found.stages:
                found.stages[-1].instructions.append(it)
            elif it.name == "ARG":
                found.arguments.append(it)
            else:
                raise UsageError(f"{it.name} comes before the first FROM.")
    if not found.stages:
        raise UsageError(f"{name} has no FROM.")
    return found


def instructions(text: str, name: str, is_trigger: bool = False) -> Iterator[Instruction]:
    """Errors name the file, or for the trigger of an ONBUILD the place, that is `name`."""
    try:
        parsed = parse_dockerfile_ast(text)
    except DockerfileSyntaxError as error:
        earlier = "\n".join(text.split("\n")[: error.line])
        hint = "Its last line is its word alone, with no space." if "heredoc" in str(error) else ""
        if re.search(r"(?im)^[ \t]*ONBUILD\s.*\s<<", earlier):
            hint = "vclust takes no here-document after ONBUILD."
        raise UsageError(
            f"{name}{'' if is_trigger else f':{error.line}'}: "
            f"{printable(str(error).partition(': ')[2][:200])}.",
            hint,
        ) from None
    except RecursionError:
        raise UsageError(f"{name} has a list that is nested too deeply.") from None
    for it in parsed.instructions:
        place = name if is_trigger else f"{name}:{it.start_line}"
        with blamed_on(place):
            whole = "".join((it.original, *it.args, *(doc.content for doc in it.heredocs)))
            if re.search("[\0\ud800-\udfff]", whole):
                raise UsageError("this is not text.", "Save the file as UTF-8.")
            if not it.args and it.name not in ("CMD", "ENTRYPOINT", "ONBUILD"):
                raise UsageError(f"{it.name} needs an argument.")
            flags, escape = _flags(it.name, it.flags), parsed.escape_token
        line = it.original.strip()
        yield Instruction(it.name, it.args, flags, it.json, it.heredocs, line, place, escape)


def content_of(heredoc: DockerfileHeredoc) -> str:
    return chomp_heredoc_content(heredoc.content) if heredoc.chomp else heredoc.content


def is_on(value: str, what: str) -> bool:
    if value.lower() not in ("true", "false", "1", "0"):
        raise UsageError(f"{what} is true or false, not {quoted(value)}.")
    return value.lower() in ("true", "1")


def _flags(instruction: str, words: list[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for word in words:
        name, equals, value = word.removeprefix("--").partition("=")
        if name not in (known := _FLAGS.get(instruction, ())):
            hint = nearest(name, known) if known else ""
            raise UsageError(f"{instruction} has no option {quoted('--' + name)}.", hint)
        if name in found and name not in _REPEATABLE:
            raise UsageError(f"--{name} is given twice.")
        if not equals and name not in _SWITCHES:
            raise UsageError(f"--{name} needs a value, as in --{name}=VALUE.")
        found.setdefault(name, []).append(value if equals else "true")
    return found


def _stage_name(start: Instruction, earlier: list[StageText]) -> str:
    if len(start.words) == 1:
        return ""
    if len(start.words) != 3 or start.words[1].upper() != "AS":
        raise UsageError("write FROM IMAGE, or FROM IMAGE AS NAME.")
    if not re.fullmatch(r"[a-z][a-z0-9_.-]*", name := start.words[2].lower()):
        raise UsageError(f"{quoted(name)} cannot name a stage.", "Begin it with a letter.")
    if any(stage.name == name for stage in earlier):
        raise UsageError(f"there is a stage {name} already.")
    return name


@contextmanager
def _lexing() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UsageError(f"{printable(str(error)[-300:])}.") from None
