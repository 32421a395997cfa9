"""The definition among a command's words, and what to type where they hold something else."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import click

from ..model.definition import parse_parts
from ..model.errors import UsageError
from ..model.text import quoted

_SCRIPT = r"\.(sh|bash|zsh|ksh|csh|py|pl|rb|r|jl|slurm|sbatch|batch|sub|job|pbs|sge)$"
_IMAGE = r"^[a-z-]+://|\.(sif|qcow2|img|raw|vmdk|tar|tgz|tar\.\w+)$"
_COUNT = r"[0-9]+"
_TAGGED = r"[\w.-]+:(?![0-9-]*$)[\w.-]+"  # with a tag that is no count


class BadDefinition(UsageError):
    """The words that are no options do not make one definition."""


def definition_of(command: str, words: Sequence[str], given: Mapping[str, Any]) -> str:
    """`command` is alloc, batch or run, and `given` has its options."""
    if given.get("restore") is not None or given.get("paths"):
        if words:
            source = "a Compose file" if given["paths"] else "a checkpoint"
            raise BadDefinition(f"{source} has its own definition.", f"Drop {words[0]}.")
        return ""
    has_image = given["image"] is not None
    if not words and has_image:
        return ""
    if not words:
        raise BadDefinition(
            "say which VMs to start, as TEMPLATE[:COUNT],...", "For example: tiny:4"
        )
    if len(words) > 1 and {"-pe", "-l"} & set(given["scheduler_args"]):
        raise UsageError("give qsub's own options with --native, as in --native '-pe mpi 4'.")
    if len(words) > 1:
        problem = f"expected one definition, and got {len(words)} words."
        raise BadDefinition(problem, _advice(command, words, has_image) + _about_the_rest())
    (word,) = words
    if _is_count(word) and has_image:
        return word
    if (_is_count(word) or _is_file_like(word)) and not _is_definition(word):
        problem = f"there is no template {quoted(word)}."
        raise BadDefinition(problem, _advice(command, words, has_image) + _about_the_rest())
    if re.fullmatch(_TAGGED, word) and not _is_definition(name := word.partition(":")[0]):
        raise BadDefinition(
            f"there is no template {quoted(name)}.",
            f"For a container's image, write --image docker://{word}",
        )
    return word


def _about_the_rest() -> str:
    """Advice shows only the words that it mends, so a line that has more must keep that."""
    if not (ctx := click.get_current_context(silent=True)):
        return ""
    typed = click.core.ParameterSource.COMMANDLINE
    others = [it for it in ctx.params.keys() - {"words", "new"} if ctx.params[it]]
    has_more = any(ctx.get_parameter_source(it) in (typed, None) for it in others)
    return " Keep the rest of your line." if has_more else ""


def _advice(command: str, words: Sequence[str], has_image: bool) -> str:
    """The same request, as it is written. Its command begins at the first word of no known kind."""
    parts: list[str] = []
    file, count, rest = "", "", [*words]
    while rest:
        if _is_count(word := rest[0]):
            if parts and ":" not in parts[-1]:
                parts[-1] += f":{word}"
            else:
                count = word
        elif _is_definition(word) or not (parts or file or count or _is_file_like(word)):
            parts.append(f"{word}:{count}" if count and ":" not in word else word)
            count = ""
        elif not file and _is_file_like(word) and (not parts or _option_for(command, word)):
            file, count = _file_and_count(word, count)
        else:
            break
        del rest[0]
    option = file and _option_for(command, file)
    if file and os.path.basename(file).startswith(("Dockerfile", "Containerfile")):
        return f"Make an image of it first: vclust image build -f {shlex.quote(file)} -t NAME"
    if option in ("-f", "-r"):
        return f"Write `{command.replace('run', 'alloc')} {option} {shlex.quote(file)}`."
    if has_image or option == "--image":
        definition = ",".join(parts) or count
    else:
        definition = ",".join(parts) or (f"tiny:{count}" if count else "tiny")
    if file and (not option or (option == "-E" and rest)):
        option, rest = "", [file, *rest]
    line = [command, *([option, file] if option else []), *(["--new"] if command == "run" else [])]
    line = [*line, definition] if definition else [it for it in line if it != "--new"]
    if option == "-b" and rest:
        return (
            f"Write `{shlex.join(line)}`. Such a script takes no arguments; a command after -- "
            "does, and runs on the host."
        )
    where = {"-b": ", which runs it in vm0. -E runs it on the host", "-E": ", which runs it here"}
    return f"Write `{shlex.join([*line, '--', *rest] if rest else line)}`{where.get(option, '')}."


def _option_for(command: str, word: str) -> str:
    """The option that takes such a file, if the command has one."""
    from ..client.allocation.restore import is_checkpoint

    path = _file_and_count(word, "")[0]
    if path.endswith((".yaml", ".yml")):
        return "-f"
    if is_checkpoint(path):
        return "-r"
    if re.search(_IMAGE, path) or os.path.isdir(path):
        return "--image"
    return {"batch": "-b", "alloc": "-E"}.get(command, "")


def _file_and_count(word: str, count: str) -> tuple[str, str]:
    """Split `app.sif:4`. In a reference, such a number is a tag."""
    path, _, last = word.rpartition(":")
    return (path, last) if path and _is_count(last) and "://" not in word else (word, count)


def _is_count(word: str) -> bool:
    return bool(re.fullmatch(_COUNT, word))


def _is_file_like(word: str) -> bool:
    path = _file_and_count(word, "")[0]
    has_suffix = re.search(rf"{_SCRIPT}|{_IMAGE}|\.ya?ml$", path, re.IGNORECASE)
    return "/" in path or bool(has_suffix) or os.path.exists(path)


def _is_definition(word: str) -> bool:
    from ..client.templates import template_names

    try:
        parts = parse_parts(word)
    except UsageError:
        return False
    return {name.partition("@")[0] for name, _ in parts} <= {*template_names()}
