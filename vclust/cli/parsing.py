"""Commands that tell their own options from the words that they pass on."""

import shlex
from collections.abc import Collection, Iterable
from typing import Any

import click

from ..model.errors import UsageError
from ..model.scheduler_options import KNOWN_NAMES, UnknownOption, parse_options
from .definitions import BadDefinition
from .output.failures import NotVerbose

_IN_ITS_PLACE = ("-r", "--restore", "-f", "--file")  # of a definition
# What users of Docker or Slurm type, and vclust's option for the same purpose.
_EQUIVALENTS = {
    **dict.fromkeys(("-i", "--interactive", "--tty"), "--pty"),
    **dict.fromkeys(("--mem", "--memory"), "--mem-per-cpu"),
    **dict.fromkeys(("--volume", "--bind"), "--mount"),
    "-e": "--env",
    "--workdir": "--cwd",
}


class _Passing(click.Command):
    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [self.options_metavar or ""]

    def _own(self, ctx: click.Context) -> dict[str, bool]:
        """Each option's spellings, and whether it takes a value."""
        known = (param for param in self.get_params(ctx) if isinstance(param, click.Option))
        return {spelling: not (it.is_flag or it.count) for it in known for spelling in it.opts}


class ForScheduler(_Passing):
    """Passes what follows `--` as `command`, and unknown options as `scheduler_args`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:  # a shell wants to complete a word
            return super().parse_args(ctx, args)
        split = args.index("--") if "--" in args else len(args)
        own, foreign = self._sort(ctx, args[:split], has_command=split < len(args))
        rest = super().parse_args(ctx, own)
        ctx.params["scheduler_args"] = tuple(foreign)
        for name in (UnknownOption(word).name for word in foreign):
            meant = _EQUIVALENTS.get(name)
            if meant in ("--pty", "--env", "--cwd") and meant in self._own(ctx):  # no salloc has it
                raise UsageError(f"No such option: {name}.", f"Did you mean {meant!r}?")
        if foreign and ctx.params.get("new", "") is None and ctx.params["image"] is None:
            raise self._without_new(ctx, foreign[0])
        # A command that began without `--` keeps any that it has.
        has_begun = not ctx.allow_interspersed_args and ctx.params.get("words")
        ctx.params["command"] = args[split if has_begun else split + 1 :]
        return rest

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UnknownOption as error:
            own = self._own(ctx)
            close = _misspelt(error.name, own, KNOWN_NAMES if error.scheduler else ())
            if _EQUIVALENTS.get(error.name) in own:
                close = _EQUIVALENTS[error.name]
            hint = f"Did you mean {close!r}?" if close else f"See `{ctx.command_path} --help`."
            if close and not error.scheduler:
                raise UsageError(f"No such option: {error.name}.", hint) from None
            raise UsageError(error.message, hint if close else error.hint or hint) from None
        except BadDefinition as error:  # a misspelt option may have taken it, or left its value
            for word in ctx.params["scheduler_args"]:
                if close := _misspelt(word, self._own(ctx)):
                    hint = f"Did you mean {close!r} for {word.partition('=')[0]}?"
                    raise UsageError(error.message, hint) from None
            raise

    def _without_new(self, ctx: click.Context, word: str) -> UsageError:
        """The error for a foreign option of a `run` in a job that exists."""
        name = UnknownOption(word).name
        if name.startswith("-") and parse_options([name])[0].name in KNOWN_NAMES:
            return UsageError(
                f"{name} needs --new: it asks the scheduler for a new cluster.",
                "To choose among the VMs of a job, use -w, as in -w 'vm[0-1]'.",
            )
        close = _misspelt(name, self._own(ctx))
        hint = f"Did you mean {close!r}?" if close else f"See `{ctx.command_path} --help`."
        return UsageError(f"No such option: {name}.", hint)

    def _sort(
        self, ctx: click.Context, args: list[str], has_command: bool
    ) -> tuple[list[str], list[str]]:
        """Split the words into vclust's and the scheduler's, which never take the last needed."""
        known, left = self._own(ctx), args[::-1]
        own: list[str] = []
        foreign: list[str] = []
        needs_word = ctx.allow_interspersed_args or not has_command  # a definition, or a command
        needs_word &= "-r" not in known or not any(w.startswith(_IN_ITS_PLACE) for w in args)
        needs_word &= not any(word.partition("=")[0] == "--image" for word in args)
        needs_word &= "--nodes" not in known  # doctor's list is optional
        while left:
            word = left.pop()
            name, equals, _ = word.partition("=") if word.startswith("--") else (word[:2], "", "")
            if word == ":":
                foreign.append(word)
            elif not word.startswith("-") or word == "-":
                own.append(word)
                needs_word = False
                if not ctx.allow_interspersed_args:
                    break
            elif name in known and (known[name] or not equals):
                _refuse_dockers_meaning(word, left[-1] if left else "", known)
                own += [word, left.pop()] if left and _lacks_value(word, known) else [word]
            else:
                from ..model.scheduler_options import takes_next

                is_spare = len(left) > needs_word
                foreign += [word, left.pop()] if is_spare and takes_next(word, left[-1]) else [word]
        return own + left[::-1], foreign


class ForProgram(_Passing):
    """A command whose own options come first. The rest, after a `--` if any, is a program's."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        known, count = self._own(ctx), 0
        while count < len(args):
            word = args[count]
            name = word.partition("=")[0] if word.startswith("--") else word[:2]
            if name not in known or (word != name and not known[name]):
                break
            count += 1 + (known[name] and word == name)
        rest = super().parse_args(ctx, args[:count])
        ctx.params["words"] = args[count + (args[count : count + 1] == ["--"]) :]
        return rest


def _refuse_dockers_meaning(word: str, following: str, own: Collection[str]) -> None:
    """Catch `-v DIR:/DIR` and `-w /DIR`, which would else fail only once a VM has booted."""
    if word == "-v" and ":/" in following and "--mount" in own:
        hint = f"To share a directory, write: --mount {shlex.quote(following)}"
        raise NotVerbose("-v means --verbose, and takes no value.", hint)
    if word == "-w" and following.startswith("/") and "--cwd" in own:
        hint = f"To run in that directory, write: --cwd {shlex.quote(following)}"
        raise UsageError("-w chooses VMs, and takes no path.", hint)


def _misspelt(word: str, own: Iterable[str], others: Iterable[str] = ()) -> str | None:
    """The long option that `word` is likely to stand for, unless it is one of a scheduler's."""
    from difflib import get_close_matches

    if not word.startswith("--") or parse_options([word])[0].name in KNOWN_NAMES:
        return None
    name = word[2:].partition("=")[0].lower()
    names = sorted({*(it[2:] for it in own if it.startswith("--")), *others})
    longer = [it for it in names if it.startswith(name) and len(name) > 2]
    return next((f"--{it}" for it in longer or get_close_matches(name, names, 1, 0.65)), None)


def _lacks_value(word: str, known: dict[str, bool]) -> bool:
    """Whether it ends in an option that takes one, as `--time` and `-dt` do, and `-t5` does not."""
    flags = "".join(
        name[1] for name, has_value in known.items() if len(name) == 2 and not has_value
    )
    return known.get(word if word.startswith("--") else f"-{word[1:].lstrip(flags)}", False)
