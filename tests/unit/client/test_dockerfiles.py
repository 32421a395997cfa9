"""Reading and planning a Dockerfile, which needs no VM."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

from vclust.client.build import dockerfile
from vclust.client.build.plan import MAX_STEPS, Planner
from vclust.client.build.steps import Heredoc
from vclust.client.images.names import local_name
from vclust.client.stack import images as stack_images
from vclust.images.repository import Revision
from vclust.model.container import ContainerConfig, Healthcheck
from vclust.model.definition import NAME
from vclust.model.errors import UsageError
from vclust.model.stack.project import StackService

IMAGES = {
    "base": ContainerConfig(env=("PATH=/bin",), cmd=("sh",), workdir="/w"),
    "triggers": ContainerConfig(on_build=("ENV FIRST=1", "RUN make")),
    "cloud": None,
}


def find_image(name):
    if name not in IMAGES:
        raise UsageError("there is no such image.")
    stored = name, 0, "", 1 << 30, ("layer",), "", "", {}
    return Revision(*stored, container=IMAGES[name], repository=Path(), name=name, number=1)


def plan(text, target="", **arguments):
    return Planner(dockerfile.parse(text, "F"), arguments, find_image).plan(target)


def actions(text, **arguments):
    return [step.action for step in plan(f"FROM base\n{text}", **arguments)[-1].steps]


def test_a_step_runs_without_a_secret_that_it_does_not_require():
    assert actions("RUN --mount=type=secret,id=a --mount=type=ssh x") == actions("RUN x")


@pytest.mark.parametrize(("name", "number"), [("SIGRTMIN+3", 37), ("rtmax-1", 63), ("3", 3)])
def test_a_service_takes_any_stop_signal_of_its_image(name, number):
    config = plan(f"FROM base\nSTOPSIGNAL {name}")[-1].config
    assert stack_images._completed(StackService("init"), config).stop_signal == number


def test_only_the_stages_that_a_target_needs_are_planned():
    text = """FROM base AS One
        FROM absent AS unused
        RUN --mount=type=secret,id=key,required true
        FROM one AS two
        FROM scratch
        COPY --from=2 a b
        RUN --mount=from=triggers,target=/t true"""
    assert [it.name for it in plan(text)] == ["one", "two", "triggers", "stage-3"]
    assert [it.name for it in plan(text, "TWO")] == ["one", "two"]
    with pytest.raises(UsageError, match="no stage 'tow'"):
        plan(text, "tow")


def test_arguments_have_dockers_scopes():
    text = """ARG IMAGE=base OUTER=1 HIDDEN=2
        FROM --platform=$BUILDPLATFORM $IMAGE AS parent
        ARG OUTER TARGETARCH GIVEN=default UNSET
        FROM parent
        ENV SEEN=$OUTER,$HIDDEN,$TARGETARCH,$GIVEN,${UNSET-none},$UNDECLARED
        ENV GIVEN=env OLD=$GIVEN
        ARG GIVEN=later
        RUN true"""
    stage = plan(text, GIVEN="given", UNDECLARED="x")[-1]
    env = ("PATH=/bin", "SEEN=1,,amd64,given,none,", "GIVEN=env", "OLD=given")
    assert stage.config.env == env
    assert {*stage.steps[0].action.process.env} == {*env, "OUTER=1", "TARGETARCH=amd64"}


@pytest.mark.parametrize(
    ("text", "field", "value"),
    [
        ("ENTRYPOINT a b", "entrypoint", ("/bin/sh", "-c", "a b")),
        ("ENTRYPOINT a", "cmd", ()),
        ('CMD ["$x"]\nENTRYPOINT a', "cmd", ("$x",)),
        ('SHELL ["bash", "-c"]\nCMD a', "cmd", ("bash", "-c", "a")),
        ("CMD []", "cmd", ()),
        ("WORKDIR a\nWORKDIR ../b/", "workdir", "/w/b"),
        ("ENV PATH one  'two'", "env", ("PATH=one  two",)),
        ('ARG P="1 2"\nEXPOSE $P 3-4/UDP', "exposed", ("1/tcp", "2/tcp", "3/udp", "4/udp")),
        ("HEALTHCHECK NONE", "healthcheck", Healthcheck(("NONE",))),
        (
            'HEALTHCHECK --start-period=1h0.5s --start-interval=250ms CMD ["a"]',
            "healthcheck",
            Healthcheck(("CMD", "a"), start_period=3600.5, start_interval=0.25),
        ),
    ],
)
def test_instructions_set_the_configuration(text, field, value):
    assert getattr(plan(f"FROM base\n{text}")[-1].config, field) == value


def test_triggers_run_first_and_only_once():
    (stage,) = plan("FROM triggers\nRUN own")
    assert [it.text for it in stage.steps] == ["RUN make", "RUN own"]
    assert "FIRST=1" in stage.config.env
    assert stage.config.on_build == ()


def test_here_documents_and_the_escape_directive():
    plain, program, fed, copied = actions(
        "ARG V=1\nRUN <<-E\n\ta $V\n\tE\nRUN <<E\n#!/bin/x\nE\nRUN cat <<E >f\n$V\nE\n"
        "COPY <<A <<'B' to\n'$V'\nA\n$V\nB\n"
    )
    assert plain.process.argv[-1] == "a $V\n"
    assert program.process.script == "#!/bin/x\n"
    assert fed.process.argv[-1] == "cat <<E >f\n$V\nE"
    assert copied.sources == (Heredoc("A", "'1'\n"), Heredoc("B", "$V\n"))
    assert copied.placement.target == "/w/to/"
    (stage,) = plan("# escape=`\nFROM scratch\nENV A=c:\\x `\n  B=`$A")
    assert stage.config.env[1:] == ("A=c:\\x", "B=$A")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("RUNN x", "unknown instruction: RUNN"),
        ("RUN", "needs an argument"),
        ("RUN <<E", "unterminated heredoc"),
        ("RUN a\0b", "not text"),
        ("RUN --mount=type=secret,id=a,required=true x", "--mount=type=secret"),
        ("RUN --mount=type=cache,target=/a,from=b x", "'from' in a cache mount"),
        ("RUN --mount=type=cache x", "needs a target"),
        ("RUN --network=host x", "--network=host"),
        ("RUN --device=gpu x", "--device"),
        ("ADD https://example.test/a /", "ADD of a URL"),
        ("COPY --chwon=a b c", "Did you mean 'chown'"),
        ("COPY --chmod=999 a b", "takes a mode"),
        ("COPY --from=0 a b", "no stage '0' before"),
        ("COPY a", "a source and a destination"),
        ("FROM --platform=linux/arm64 base", "linux/arm64"),
        ("FROM $NOTHING", "is empty"),
        ("ENV A=${B:?needed}", "B: needed"),
        ("EXPOSE 70000", "not a port"),
        ("STOPSIGNAL SIGNONE", "not a signal"),
        ("HEALTHCHECK --interval=5 CMD x", "not a duration"),
        ("SHELL sh -c", "takes a list"),
        ("ONBUILD FROM a", "other than"),
    ],
)
def test_a_refusal_has_its_cause_and_its_line(line, said):
    with pytest.raises(UsageError, match=f"^F:3: .*{re.escape(said)}"):
        plan(f"FROM base\n# a remark\n{line}\n")


def test_other_refusals():
    for text, said in {
        "# syntax=other/frontend\nFROM base": "F:1: .*frontend",
        "FROM cloud\nCMD x": "F:2: CMD means nothing in a cloud image",
        "FROM base AS a\nRUN --device=x y\nFROM a": "F:2: vclust",
        "FROM base" + "\nRUN x" * (MAX_STEPS + 1): f"F:{MAX_STEPS + 2}: .*limit",
        "FROM base\nENV A=x" + "\nENV A=$A$A" * 40: "F:22: .*limit",
        "# nothing": "F has no FROM",
    }.items():
        with pytest.raises(UsageError, match=f"^{said}"):
            plan(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_gives_the_same_steps(tmp_path, encoding):
    text = "# escape=`\nFROM base\nRUN a `\n é\nRUN <<E\nb\nE\n"
    (tmp_path / "F").write_text(text, encoding, newline="\r\n")
    assert plan(dockerfile.read_text(str(tmp_path / "F"), "F"))[0].steps == plan(text)[0].steps


NAMES = "FROM RUN COPY ADD ARG ENV LABEL CMD ENTRYPOINT SHELL USER WORKDIR EXPOSE VOLUME ONBUILD"
PIECES = r"""base cloud a AS 0 = $a ${a:- ${a/ } " ' \ [ ] [] ["a"] <<E <<-'E' E / , CMD NONE é ²
    --mount= --from= --chmod= --chown= --link --interval= type=cache target=/a size= uid= RUN"""
lines = st.builds(
    "{} {}".format,
    st.sampled_from([*NAMES.split(), "HEALTHCHECK", "STOPSIGNAL", "E", ""]),
    st.lists(st.sampled_from([*PIECES.split(), *"     \n\r"]), max_size=8).map("".join),
)


@given(st.lists(lines, max_size=3))
@settings(max_examples=400)
def test_any_text_is_planned_or_refused_with_a_line(rows):
    try:
        assert plan("\n".join(["FROM base AS a", *rows]))
    except UsageError as error:
        assert re.match(r"F:\d+: ", str(error))


@pytest.mark.parametrize(
    ("tag", "name"),
    [
        ("App_1", "App_1"),
        ("app:latest", "app"),
        ("docker.io/library/python:3.12", "python-3.12"),
        ("shop/web:1.2", "shop-web-1.2"),
        ("example.test:5000/web", "example.test-5000-web"),
    ],
)
def test_a_tag_has_a_name(tag, name):
    assert local_name(tag) == name


def test_long_tags_get_valid_names_that_differ():
    names = {local_name(f"{first}/{'b' * 80}:1") for first in "xy"}
    assert len(names) == 2
    assert all(re.fullmatch(NAME, name) for name in names)
