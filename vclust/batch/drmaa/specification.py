"""What the scheduler is asked for: DRMAA's native specification.

From weakest to strongest: the settings of batch.yaml, its batch-args, the command line.
"""

import re
from collections.abc import Callable

from ...config import grid
from ...config.batch import BatchSettings
from ...model.errors import UsageError
from ...model.report import blamed_on
from ...model.request import Request
from ...model.scheduler_options import KNOWN_NAMES, Option, UnknownOption, parse_options
from ...model.text import quoted
from ..scheduled.placement import HOST_OVERHEAD


def _read_count(text: str) -> str:
    if not re.fullmatch(r"[1-9][0-9]{0,4}", text):
        raise UsageError(f"{quoted(text)} is not a number of hosts.")
    return text


# Grid Engine's and PBS's -q is a queue, and so is what Slurm calls a partition.
_SYNONYMS = {"qos": "queue", "partition": "queue", "parallel-environment": "pe"}
_READERS: dict[str, Callable[[str], str]] = {
    "queue": grid.read_word,
    "account": grid.read_word,
    "pe": grid.read_parallel_environment,
    "native": grid.read_options,
    "nodes": _read_count,
}
# The scheduler would join two of these, where the later is meant to replace the earlier.
_NATIVE_FORMS = {"pe": r"(?:^|\s)-pe\s+\S+\s+\S+", "queue": r"(?:^|\s)(?<!-soft )-q\s+\S+"}
_TIME_RESOURCES = {
    "PBS|Torque": "walltime",
    r"\b[SUAO]?GE\b|Grid ?Engine|\bO[CG]S\b|\bGCS\b": "h_rt",
}


class Specification:
    def __init__(self, request: Request, site: BatchSettings) -> None:
        self._request = request
        self.is_held = False
        self._values = {"queue": site.grid.queue, "pe": site.grid.parallel_environment}
        self._native: list[str] = []
        self._add_native(site.grid.native_specification)
        for source, words in (
            ("batch-args in batch.yaml: ", site.batch_args),
            ("", request.scheduler_args),
        ):
            try:
                if any(word.startswith("--qo") for word in words):
                    raise _unknown(Option("qos"))
                for option in parse_options(words):
                    self._take(option)
            except UsageError as error:
                raise (UsageError(f"{source}{error}") if source else error) from None
        if request.exclusive:
            raise UsageError(
                "each site has its own resource for --exclusive.",
                "Name it with --native, as in --native '-l exclusive'.",
            )
        self._check_shape()

    @property
    def job_name(self) -> str:
        """The job's name for the scheduler, which takes none that begins with a digit."""
        name = self._request.name or "vclust"
        return name if name[0].isalpha() else f"vclust-{name}"

    def text(self, system: str, margin: float) -> str:
        """The options for the scheduler that DRMAA calls `system`, with `margin` more time."""
        known = (name for sign, name in _TIME_RESOURCES.items() if re.search(sign, system, re.I))
        if not (resource := next(known, None)):
            raise UsageError(
                f"the DRMAA library is that of {quoted(system)}, and vclust needs Grid Engine's "
                "or PBS's.",
                "Set `drmaa-library` in batch.yaml, or choose another --backend.",
            )
        parts = ["-r n", self._values["pe"], *self._native]  # a cluster does not start twice
        for name, flag in (("queue", "-q"), ("account", "-A")):
            parts += [f"{flag} {self._values[name]}"] if self._values.get(name) else []
        if self._request.time_limit:
            minutes, seconds = divmod(self._request.time_limit + int(margin), 60)
            parts.append(f"-l {resource}={minutes // 60}:{minutes % 60:02}:{seconds:02}")
        return grid.fill(" ".join(filter(None, parts)), self._sizes())

    def _take(self, option: Option) -> None:
        name = _SYNONYMS.get(option.name, option.name)
        if option == Option("hold"):
            self.is_held = True
            return
        if name not in _READERS:
            raise _unknown(option)
        if option.value is None:
            raise UsageError(f"--{name} needs a value.")
        with blamed_on(f"--{name}"):
            self._values[name] = _READERS[name](option.value)
        if name == "native":
            self._add_native(self._values[name])
        elif name in _NATIVE_FORMS:
            self._drop_native(name)

    def _add_native(self, text: str) -> None:
        for name, form in _NATIVE_FORMS.items():
            if re.search(form, text):
                self._values[name] = ""
                self._drop_native(name)
        self._native.append(text)

    def _drop_native(self, name: str) -> None:
        self._native = [re.sub(_NATIVE_FORMS[name], "", text).strip() for text in self._native]

    def _check_shape(self) -> None:
        asked, slots = " ".join([self._values["pe"], *self._native]), self._sizes()["slots"]
        if slots > 1 and not self._values["pe"] and not re.search("-pe |select=|nodes=", asked):
            raise UsageError(
                f"{self._request.definition} needs {slots} slots, and a job gets one unless it "
                "has a parallel environment.",
                "Give --pe NAME, or set `parallel-environment` in batch.yaml. `qconf -spl` lists "
                "Grid Engine's.",
            )
        if "nodes" in self._values and not re.search(r"%\{(hosts|slots-per-host)\}", asked):
            raise UsageError(
                "-N has no effect unless the parallel environment's template has %{hosts}.",
                "Drop it; in Grid Engine, the environment's allocation rule chooses the hosts.",
            )

    def _sizes(self) -> dict[str, int]:
        request = self._request
        count, cpus = len(request.templates()), request.most_cpus
        hosts = int(self._values.get("nodes", 1))
        largest = max(request.memory(t) + t.overhead for t in set(request.templates()))
        return {
            "vms": count,
            "cpus": cpus,
            "slots": count * cpus,
            "hosts": hosts,
            "slots-per-host": -(-count // hosts) * cpus,
            "memory": largest + HOST_OVERHEAD,
            "memory-per-slot": -(-(largest + HOST_OVERHEAD) // cpus),
        }


def _unknown(option: Option) -> UsageError:
    word = Option(option.name).words[0]
    hint = (
        "It takes --queue, --pe, --nodes, --account and --hold; give qsub's own as in --native "
        "'-l h_vmem=1G'."
    )
    if option.name not in KNOWN_NAMES and len(option.name) > 1:  # it may be a misspelt one
        return UnknownOption(word, "the drmaa backend", hint)
    return UsageError(f"the drmaa backend has no option {word}.", hint)
