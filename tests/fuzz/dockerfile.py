"""A Dockerfile, through to the plan of its build."""

import posixpath
import re

from tests.unit.client.test_dockerfiles import plan
from vclust.client.build.steps import Copy, Files, Run, Stage, described
from vclust.model.container import ContainerConfig
from vclust.model.errors import UsageError
from vclust.system import codec
from vclust.system.files import digest

from . import mutations

_STAGES = rb"""# syntax=docker/dockerfile:1
ARG IMAGE=base V
FROM --platform=$BUILDPLATFORM ${IMAGE:-x} AS one
ARG V GIVEN="a b"
RUN --mount=type=cache,target=/c,id=i,mode=0700,uid=1 --network=none make \
  all
FROM one AS two
COPY --from=triggers --chown=1:2 --chmod=u+x --exclude=*.o a* ${GIVEN#g} d/
FROM scratch
ADD --unpack=false --link ["a b", "../c"]
COPY --from=1 --parents /a ./
RUN --mount=from=two,source=/s,target=t,rw --mount=type=tmpfs,dst=/m,size=1m,ro ["x"]
"""
_SETTINGS = rb"""FROM triggers
ENV A=1 B="$A ${A:+x} ${A%1}" C='$A'\ d
ENV D ${B/1/2} e
LABEL a=b
WORKDIR ../$A
USER a:b
EXPOSE 80 53/udp 1:8000-8002
VOLUME ["/v"]
STOPSIGNAL SIGRTMIN+1
HEALTHCHECK --interval=1m30s --retries=2 CMD true
HEALTHCHECK NONE
SHELL ["bash", "-c"]
CMD x
ENTRYPOINT ["y", "\u00e9"]
ONBUILD COPY a b
MAINTAINER me
FROM base
COPY --from=0 a b
"""
_HEREDOCS = b"""# escape=`
FROM cloud
RUN <<END
#!/bin/sh
END
RUN --mount=type=secret,id=a --security=insecure cat <<-A `
  <<'B'
\ta
\tA
B
COPY <<name /etc/
$GIVEN
name
"""


def run(data):
    try:
        stages = plan(data.decode(errors="surrogateescape"), GIVEN="given")
    except UsageError as error:
        assert re.match(r"F(:\d+:| has )|\d+ stages ", str(error)), error
        return False
    for number, stage in enumerate(stages):
        needed = [stage.base] if isinstance(stage.base, Stage) else []
        for step in stage.steps:
            needed += [it.stage for it in step.sources if isinstance(it, Files) and it.stage]
            digest(described(step))
            _check(step.action)
        assert all(it in stages[:number] for it in needed)
        assert codec.decode(codec.encode(stage.config), ContainerConfig | None) == stage.config
    return True


def _check(action):
    if isinstance(action, Run):
        paths = [it.target for it in action.mounts]
        assert not any(b"\0" in it.encode() for it in (*action.process.argv, *action.process.env))
    else:
        paths = [action.placement.target if isinstance(action, Copy) else action.path]
    for path in paths:
        assert posixpath.isabs(path) and ".." not in path.split("/")


def seeds():
    return [_STAGES, _SETTINGS, _HEREDOCS, b"FROM base\nRUN a\n"]


def mutate(data, dice):
    return mutations.text(data, dice, seeds())
