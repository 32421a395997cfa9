"""`.env` files, and the variables within their values."""

import re

from vclust.compose.env_file import parse_env, parse_raw_env
from vclust.compose.interpolation import substitute
from vclust.compose.nodes import MAX_TEXT, Budget, Report, TooLarge
from vclust.model.errors import UsageError

from . import mutations

_OUTER = {"GIVEN": "$x", "EMPTY": ""}


def run(data):
    text = data.decode(errors="surrogateescape")
    assert substitute(text.replace("$", "$$"), _OUTER, None, Budget()) == text
    try:
        found = _parsed(text)
        written = "".join(f'{name}="{_escaped(value)}"\n' for name, value in found.items())
        assert sum(map(len, found.values())) <= MAX_TEXT + len(text)
    except TooLarge:
        return False
    except UsageError as error:
        assert re.match(r"F:\d+: ", str(error)) and str(error).isprintable()
        return False
    assert len(written) > 100_000 or _parsed(written) == found
    try:
        parse_raw_env(text, "F", raw := {}, _OUTER)
    except UsageError:
        return True
    assert all(f"{name}={value}" in text or name in _OUTER for name, value in raw.items())
    return True


def _parsed(text):
    parse_env(text, "F", found := {}, _OUTER, Report(lambda _: None), Budget())
    return found


def _escaped(value):
    return re.sub(r'[\\"$]', r"\\\g<0>", value)


def seeds():
    return [
        b"export A='a\\'$b' # c\n# d\nB: \"${A:-c}\\n\\0101\\$\\x\"\r\nGIVEN\nC=$A$A$B #e\n",
        b"A=${U-${EMPTY:-{x}}}${GIVEN:+$$y}${GIVEN?no}${U+z}\nA=$A$A$A$A${A}\nD.e[0]=\n",
    ]


def mutate(data, dice):
    return mutations.text(data, dice, seeds())
