"""Commands and health tests. A command in one line is split as Compose does it, with no shell."""

from ...model.errors import UsageError
from ..nodes import Node
from .forms import items, text

_OPERATORS = ";&|<>"


def split_command(line: str) -> tuple[list[str], str]:
    """The words of a line, and the shell's operator at which Compose stops reading, if any."""
    words: list[str] = []
    word: list[str] | None = None
    quote, is_escaped, in_backticks, in_parentheses = "", False, False, False
    stop = ""
    for char in line:
        piece = char
        if is_escaped:
            is_escaped, piece = False, {"n": "\n", "t": "\t"}.get(char, char)
        elif in_parentheses and char != "(":
            in_parentheses = char != ")"
        elif in_backticks:
            in_backticks = char != "`"
        elif char == "\\" and quote != "'":
            is_escaped, piece = True, ""
        elif char in "'\"" and quote in ("", char):
            quote, piece = "" if quote else char, ""
        elif quote:
            pass
        elif char == "`":
            in_backticks = True
        elif char in "()":
            if in_parentheses or char == ")" or not word or word[-1] != "$":
                raise _malformed("a parenthesis outside quotes")
            in_parentheses = True
        elif char in _OPERATORS:
            if char == ">" and word and set(word) <= set("0123456789"):  # as in 2>
                word = None
            stop = char
            break
        elif char in " \t\r\n":
            if word is not None:
                words.append("".join(word))
            word = None
            continue
        word = word or []
        if piece:
            word.append(piece)
    if quote or is_escaped or in_backticks or in_parentheses:
        raise _malformed("a quote or a parenthesis that is not closed, or a backslash at its end")
    return words if word is None else [*words, "".join(word)], stop


def _malformed(what: str) -> UsageError:
    return UsageError(f"the command has {what}.", 'For a shell, write [sh, -c, "LINE"].')


def _words(node: Node) -> tuple[str, ...]:
    words = items(node)
    for word in words:
        if word.fault:
            raise UsageError(word.fault)
    return tuple(text(word).value for word in words)


def command(node: Node) -> Node:
    if not isinstance(node.value, str):
        return node.having(_words(node))
    words, stop = split_command(text(node).value)
    warning = f'no shell reads this, so it ends at its `{stop}`. Write [sh, -c, "LINE"].'
    return node.having(tuple(words), warning=warning if stop else "")


def health_test(node: Node) -> Node:
    if isinstance(node.value, str):
        return node.having(("CMD-SHELL", text(node).value))
    match words := _words(node):
        case () | ("CMD", _, *_) | ("CMD-SHELL", _):
            return node.having(words)
        case ("NONE", *_):
            return node.having(words[:1])
        case ("CMD-SHELL", _, *_):
            return node.having(words[:2], warning="CMD-SHELL runs only the item that follows it.")
    raise UsageError("write [CMD, PROGRAM, ...], [CMD-SHELL, LINE], [NONE], or one line.")
