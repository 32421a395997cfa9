"""Laws of interpolation and merging, and no crash on any document."""

import copy
import json
from contextlib import suppress

import msgspec
import yaml
from hypothesis import given, settings, strategies as st

from vclust.compose.env_file import parse_env
from vclust.compose.interpolation import substitute
from vclust.compose.nodes import Budget, Report
from vclust.compose.syntax import service
from vclust.compose.syntax.commands import split_command
from vclust.model.errors import UsageError
from vclust.model.stack.project import Project

from . import samples

texts = st.text(st.sampled_from("aA${}:-+?\\'\"# \n\xe9"), max_size=12)


def substituted(text, **variables):
    return substitute(text, variables, lambda _: None, Budget())


@given(texts)
def test_doubled_dollars_keep_any_text(text):
    assert substituted(text.replace("$", "$$"), A="x") == text


@given(texts)
def test_a_value_is_not_read_again(value):
    assert substituted("$A|${A}|${B:-$A}|${A+${A}}", A=value) == "|".join([value] * 4)


@given(st.lists(texts, max_size=4))
def test_quoted_words_come_back(words):
    line = " ".join("'" + word.replace("'", "'\\''") + "'" for word in words)
    assert split_command(line) == (words, "")


@given(st.dictionaries(st.sampled_from("ABC"), texts), texts)
def test_quoted_variables_come_back_and_other_text_is_read_or_refused(variables, noise):
    escapes = str.maketrans({char: "\\" + char for char in '\\"$'})
    text = "".join(f'{name}="{value.translate(escapes)}"\n' for name, value in variables.items())
    parse_env(text, ".env", found := {}, {}, Report(lambda _: None), Budget())
    assert found == variables
    with suppress(UsageError):
        parse_env(f"A={noise}\n{noise}", ".env", {}, {}, Report(lambda _: None), Budget())


def some(*values):
    return st.lists(st.sampled_from(values), max_size=2, unique=True)


layers = st.fixed_dictionaries(
    {"image": st.sampled_from("ab")},
    optional={
        "command": some("a", "b"),
        "environment": some("A=1", "A=2", "B=1")
        | st.dictionaries(st.sampled_from("AB"), st.just("3")),
        "ports": some("1:1", "2:1", "1-2:1-2"),
        "volumes": st.sampled_from([["/a:/a"], ["/b:/a:ro"], ["/b", "/c"]]),
        "dns": some("192.0.2.1", "192.0.2.2"),
        "healthcheck": st.sampled_from([{"test": "a"}, {"test": ["CMD", "b"], "retries": 2}]),
    },
)


def merged(shop, *layers):
    shop.write({f"{n}.yaml": f"services: {{web: {text}}}" for n, text in enumerate(layers)})
    return without_places(shop.load(files=[f"{n}.yaml" for n in range(len(layers))]).services[0])


def without_places(service):
    def bare(found):
        return {key: value for key, value in found.items() if not key.endswith("place")}

    return json.loads(msgspec.json.encode(service), object_hook=bare)


@given(first=layers, second=layers)
def test_laws_of_merging(shop, first, second):
    one, two = json.dumps(first), json.dumps(second)
    both = merged(shop, one, two)
    assert merged(shop, one, two, two) == both
    assert merged(shop, one, f"!override {two}") == merged(shop, two)
    resets = ", ".join(f"{key}: !reset null" for key in first if key != "image")
    assert merged(shop, one, f"{{{resets}}}", two) == merged(shop, two)
    extended = {"services": {"web": second | {"extends": "base"}, "base": first}}
    assert without_places(shop.load(json.dumps(extended)).services[0]) == both


WHOLE = yaml.load(
    samples.EVERY_KEY.replace("<<: [*base, *more]", "").replace("<<: *env", ""), yaml.BaseLoader
)
KEYS = [*service.HONOURED, *service.ACCEPTED, "type", "target", "source", "path", "file", "name"]
KEYS += ["service", "soft", "external", "web", "data", "x-a", "", "\x1b", "include", "services"]
values = st.recursive(
    st.sampled_from(
        [None, True, 0, -1, 1.5, 10**30, "", "web", "db", "/a", "${A:?}", "a:b", "\x1b"]
    ),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=2)
    ),
    max_leaves=4,
)


def changed(data, document):
    """The document with one value replaced or added, at any depth."""
    node = document = copy.deepcopy(document)
    if isinstance(node.get("services"), dict) and data.draw(st.integers(0, 3)):
        node = node["services"]
    while True:
        keys = list(node) if isinstance(node, dict) else range(len(node))
        key = data.draw(st.sampled_from(keys))
        if not (isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 4))):
            break
        node = node[key]
    if isinstance(node, dict) and data.draw(st.booleans()):
        key = data.draw(st.sampled_from(KEYS))
    node[key] = data.draw(values)
    return document


@settings(max_examples=300)
@given(data=st.data())
def test_any_document_is_read_or_refused_with_its_lines(shop, data):
    documents = [changed(data, WHOLE) for _ in range(data.draw(st.integers(1, 2)))]
    text = "\n---\n".join(json.dumps(document) for document in documents)
    tag = data.draw(st.sampled_from(["", "!reset ", "!override "]))
    key = f'"{data.draw(st.sampled_from(KEYS))}": '
    shop.write({"token": "", "compose.yaml": (key + tag).join(text.rsplit(key, 1))})
    try:
        project = shop.load(environment={"GIVEN": ""})
    except UsageError as error:
        for line in str(error).split("\n"):
            assert line.startswith(("compose.yaml:", "There are")) and line.isprintable()
    else:
        assert msgspec.json.decode(msgspec.json.encode(project), type=Project) == project
