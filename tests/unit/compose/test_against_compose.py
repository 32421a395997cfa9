"""vclust and the real docker-compose read the same from the same files."""

import json
import random

import pytest

from tests.support import compose_corpus, docker_compose
from vclust.compose.syntax.commands import split_command
from vclust.model.errors import UsageError

from . import samples

VARIABLES = {"GIVEN": "given", "EMPTY": "", "ODD": "a $GIVEN } 'b'"}


@pytest.mark.parametrize(
    ("files", "options"),
    [
        (samples.KEYS, {}),
        (samples.KEYS, {"profiles": ["*"]}),
        (samples.OVERRIDES, {}),
        (samples.EXTENDS, {}),
        (samples.SETTINGS, {}),
        (samples.SETTINGS, {"env_files": ["other.env"]}),
        (samples.SETTINGS, {"profiles": ["y"]}),
        (samples.SETTINGS, {"profiles": ["x"], "env_files": ["other.env", "last.env"]}),
        (samples.EXTENDS, {"files": ["more/a.yaml", "part/compose.yaml"]}),
        (samples.EXTENDS | {".env": "COMPOSE_FILE=more/a.yaml:more/b.yaml\nV=1"}, {}),
    ],
)
def test_tricky_projects(shop, files, options):
    shop.write(files)
    assert docker_compose.differences(shop.path, environment=VARIABLES, **options) == []


def test_the_corpus_tool_counts_and_gives_reasons(shop, capsys):
    shop.write(
        {
            "a/compose.yaml": "services: {a: {image: x}}",
            "b/compose.yml": "services: {a: {image: x, pid: host}}",
            "c/compose.yaml": "services: {a: {image: x, environment: {DAY: 2001-02-03}}}",
        }
    )
    assert compose_corpus.main(shop.path)
    output = capsys.readouterr().out
    assert "b/compose.yml:1: services.a.pid" in output
    assert "services.a.environment: vclust has [['DAY', '2001-02-03']]" in output
    assert output.endswith("2 of 3 accepted; docker-compose agrees on 1\n")


def both_environments(shop):
    theirs = docker_compose.config(shop.path, environment=VARIABLES)["services"]["a"]
    return dict(shop.load(environment=VARIABLES).services[0].environment), theirs["environment"]


def words(dice, pieces, most):
    return "".join(dice.choices(pieces, k=dice.randint(0, most)))


def template(dice, depth=0):
    pieces = []
    for _ in range(dice.randint(0, 3)):
        name = dice.choice([*VARIABLES, "UNSET", "V1", "V2"])
        if depth < 3 and dice.random() < 0.4:
            operator = dice.choice([":-", "-", ":+", "+", *[":?", "?"] * (name == "GIVEN")])
            pieces.append(f"${{{name}{operator}{template(dice, depth + 1)}}}")
        else:
            plain = ["$$", "$ ", "$1", "-", ":", "+", "?", " ", "x", "\xe9", "{x}", "$${A}", "#"]
            pieces.append(dice.choice([f"${name}", f"${{{name}}}", dice.choice(plain)]))
    return "".join(pieces)


@pytest.mark.parametrize("seed", range(2))
def test_generated_interpolation(shop, seed):
    dice = random.Random(seed)
    values = {f"K{number}": template(dice) for number in range(1000)}
    shop.write(
        {"compose.yaml": json.dumps({"services": {"a": {"image": "a", "environment": values}}})}
    )
    ours, theirs = both_environments(shop)
    assert [
        (values[key], ours[key], theirs[key]) for key in values if ours[key] != theirs[key]
    ] == []


def test_generated_scalars(shop):
    dice = random.Random(0)
    pieces = [*"00011789._", "e", "E+", "0x", "0o", "0b", "f", ":", "000", "-"]
    values = [
        dice.choice("0011+-.5") + words(dice, pieces, 5) + dice.choice("019.") for _ in range(2000)
    ]
    values += ["no", "On", "y", "TRUE", "tRue", "1e3", "1e21", "1e-5", "123456.0", "1234567.0"]
    values += ["9" * 19, "9" * 20, "-" + "9" * 19, "1e999", "-0.0", "0X1F", "_1", "1_"]
    lines = "".join(f"      K{number}: {value}\n" for number, value in enumerate(values))
    shop.write({"compose.yaml": f"services:\n  a:\n    image: a\n    environment:\n{lines}"})
    ours, theirs = both_environments(shop)
    found = [(value, ours[f"K{n}"], theirs[f"K{n}"]) for n, value in enumerate(values)]
    assert [it for it in found if it[1] != it[2]] == []


def env_line(dice, name):
    common = [
        "a",
        " ",
        "#",
        " #",
        "=",
        "\t",
        "\xe9",
        "\\n",
        "\\t",
        "\\\\",
        "\\x",
        "\\0101",
        "\\07 ",
    ]
    common += ["$$", "${GIVEN}", "$V1 ", "${V2:-d}", "${UNSET-e}", "\\$ ", '\\"', "\\'"]
    if mark := dice.choice(["", "'", '"']):
        inner = words(dice, [*common, "\n", "'" if mark == '"' else '"'], 6)
        value = mark + inner + mark + dice.choice(["", " ", " # note", "# note"])
    else:
        value = words(dice, [*common, "a'", 'a"'], 6)
    start = dice.choice(["", "", "export ", "  ", "\n", "# it's a note\n", "GIVEN\n", "UNSET\n"])
    return start + name + dice.choice(["=", "=", " = ", ": "]) + value + "\n"


@pytest.mark.parametrize("file", [".env", "service.env"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_generated_env_files(shop, file, newline):
    dice = random.Random(file + newline)
    lines = {f"V{number}": env_line(dice, f"V{number}") for number in range(1000)}
    if newline != "\n":  # within quotes, docker-compose would keep the carriage return
        lines = {key: line for key, line in lines.items() if line.count("\n") == 1}
    keys = {"environment": list(lines)} if file == ".env" else {"env_file": file}
    shop.write({"compose.yaml": json.dumps({"services": {"a": {"image": "a", **keys}}})})
    shop.write({file: "".join(lines.values()).replace("\n", newline).encode()})
    ours, theirs = both_environments(shop)
    assert [(lines[key], ours[key], theirs[key]) for key in lines if ours[key] != theirs[key]] == []
    assert ours == theirs


def test_generated_commands(shop):
    dice, lines, refused = random.Random(0), [], []
    while len(lines) < 600:
        line = words(dice, [*"aant2   ''\"\"\\\\`;&|>#()\n", "$(", "$(a b)", "\t"], 8)
        try:
            lines.append((line, split_command(line)[0]))
        except UsageError:
            refused.append(line)

    def read(commands):
        services = {
            f"s{number}": {"image": "a", "command": line.replace("$", "$$")}
            for number, line in enumerate(commands)
        }
        shop.write({"compose.yaml": json.dumps({"services": services})})
        found = docker_compose.config(shop.path)["services"]
        return [found[name]["command"] for name in services]

    theirs = read(line for line, _ in lines)
    assert [(*it, other) for it, other in zip(lines, theirs, strict=True) if it[1] != other] == []
    for line in refused[:15]:
        with pytest.raises(docker_compose.Refused):
            read([line])


@pytest.mark.parametrize(
    "text", ["${", "${}", "${1}", "${A/b/c}", "${A:b}", "${A:-b", "${A-\n}", "${A:?}", "${ A}"]
)
def test_both_refuse_bad_interpolation(shop, text):
    assert "compose.yaml:1: " in shop.refusals(json.dumps({"services": {"a": {"image": text}}}))[0]
    with pytest.raises(docker_compose.Refused):
        docker_compose.config(shop.path)
