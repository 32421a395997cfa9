"""Commands that tell their own options from the words that they pass on."""

from typing import Any

import click

from ..model.errors import closest
from ..model.scheduler_options import UnknownOption

_IN_ITS_PLACE = ("-r", "--restore", "-f", "--file")  # of a definition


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
        if foreign and ctx.params.get("new", "") is None and ctx.params["image"] is None:
            raise self._unknown(ctx, foreign[0])
        # A command that began without `--` keeps any that it has.
        has_begun = not ctx.allow_interspersed_args and ctx.params.get("words")
        ctx.params["command"] = args[split if has_begun else split + 1 :]
        return rest

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UnknownOption as error:
            raise self._unknown(ctx, error.word) from None

    def _unknown(self, ctx: click.Context, word: str) -> click.UsageError:
        name = word.partition("=")[0] if word.startswith("--") else word[:2]
        close = closest(name, self._own(ctx)) if name.startswith("--") else None
        advice = f" Did you mean {close!r}?" if close else ""
        return click.UsageError(f"No such option: {name}, without a scheduler.{advice}", ctx)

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
                own += [word, left.pop()] if left and _lacks_value(word, known) else [word]
            else:
                from ..model.scheduler_options import takes_next

                is_spare = len(left) > needs_word
                foreign += [word, left.pop()] if is_spare and takes_next(word, left[-1]) else [word]
        return own + left[::-1], foreign


class ForProgram(_Passing):
    """A command whose own options come first. All from the next word on is a program's."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        known, count = self._own(ctx), 0
        while count < len(args):
            word = args[count]
            name = word.partition("=")[0] if word.startswith("--") else word[:2]
            if name not in known or (word != name and not known[name]):
                break
            count += 1 + (known[name] and word == name)
        rest = super().parse_args(ctx, args[:count])
        ctx.params["words"] = args[count:]
        return rest


def _lacks_value(word: str, known: dict[str, bool]) -> bool:
    """Whether it ends in an option that takes one, as `--time` and `-dt` do, and `-t5` does not."""
    flags = "".join(
        name[1] for name, has_value in known.items() if len(name) == 2 and not has_value
    )
    return known.get(word if word.startswith("--") else f"-{word[1:].lstrip(flags)}", False)
