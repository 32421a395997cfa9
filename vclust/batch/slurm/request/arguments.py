"""What salloc and sbatch are asked for.

From weakest to strongest: vclust's defaults, the site's batch-args, a script's #SBATCH lines,
SBATCH_* or SALLOC_* variables, the command line.
"""

import os
import re
from collections.abc import Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from ....config.site_networks import Pool
from ....model.errors import UsageError
from ....model.report import blamed_on
from ....model.request import Request
from ....model.scheduler_options import (
    KNOWN_NAMES,
    Option,
    UnknownOption,
    parse_directives,
    parse_options,
    value_of,
)
from ....model.units import format_duration, parse_size
from ...scheduled.placement import memory_for
from .. import commands, environment
from ..configuration import Configuration
from ..host_lists import parse_hosts
from . import gres, memory, unequal, warning

_MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
_RIVALS = (_MEMORY, ("requeue", "no-requeue"), ("exclusive", "oversubscribe"))
_VARIABLES = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE", "array": "ARRAY_INX"}
_REFUSED = {
    "wrap": "give the command after --",
    "no-shell": "use `vclust alloc --detach`",
    "kill-command": "vclust ends the command itself",
    "wait": "use `vclust batch --wait`",
    "vm": "vclust passes it to srun itself",
}
_DEFAULTS = (Option("job-name", "vclust"), Option("wait-all-nodes", "1"))
_WHOLE_NODES = (Option("exclusive"), Option("ntasks-per-node", "1"), Option("mem", "0"))
# Options that a trial leaves out: they only put a job off, or sbatch does not have them.
_NOT_TRIED = (
    "array",
    "begin",
    "bell",
    "deadline",
    "dependency",
    "hold",
    "immediate",
    "no-bell",
    "x11",
)
_ONLY_AT_FIRST = ("array", "begin", "chdir", "clusters", "dependency", "hold")
_DROPPED = ("quiet", "parsable")  # they would change the answer that vclust reads


def _rivals(name: str) -> Sequence[str]:
    return next((group for group in _RIVALS if name in group), (name,))


def _overridden(weak: Sequence[Option], strong: Sequence[Option]) -> list[Option]:
    taken = {name for option in strong for name in _rivals(option.name)}
    return [*(option for option in weak if option.name not in taken), *strong]


def _variable(program: str, name: str) -> str | None:
    suffix = _VARIABLES.get(name) or name.upper().replace("-", "_")
    return os.environ.get(f"{program.upper()}_{suffix}")


def _check_names(request: Request) -> None:
    """Ask Slurm about the unusual options, which may be a plugin's or misspelt ones of vclust's."""
    for option in parse_options(request.scheduler_args):
        if option.name not in KNOWN_NAMES and len(option.name) > 1:
            (word,) = option.words
            answers = (commands.call([it, word, "--usage"])[2] for it in ("sbatch", "salloc"))
            if all(re.search("unrecognized option|is ambiguous", it) for it in answers):
                raise UnknownOption(word, "Slurm")


def refine(request: Request, script: bytes) -> Request:
    """Let a script's #SBATCH lines size the VMs, as the same options on the command line do."""
    _check_names(request)
    directives = parse_directives(script)
    cpus = value_of(directives, "cpus-per-task")
    size = value_of(directives, "mem-per-cpu")
    count = value_of(directives, "ntasks")
    if count is not None and count != str(len(request.templates())):
        raise UsageError(
            f"the script asks for {count} tasks, and {request.definition} makes one for each of "
            f"{len(request.templates())} VMs.",
            "Drop that #SBATCH line.",
        )
    if cpus is not None and "cpus" not in request.stated:
        if not (cpus.isascii() and cpus.isdigit() and len(cpus) < 9):
            raise UsageError(f"the script's --cpus-per-task={cpus} is not a number.")
        request = replace(request, cpus=int(cpus), stated=(*request.stated, "cpus"))
    is_overruled = any(o.name in _MEMORY for o in parse_options(request.scheduler_args)) or any(
        _variable("sbatch", name) for name in _MEMORY
    )
    if size is not None and request.memory_per_cpu is None and not is_overruled:
        request = replace(request, memory_per_cpu=parse_size(size))
    kept = tuple(word for o in directives if o.name != "mem-per-cpu" for word in o.words)
    return replace(request, directives=request.directives + kept)


class Arguments:
    """The options of one salloc or sbatch, merged from all their sources."""

    def __init__(
        self,
        program: str,
        request: Request,
        site: Sequence[str],
        defaults: Sequence[Option] = (),
        stated: Sequence[Option] = (),
    ) -> None:
        self._program = program
        self._request = request
        with blamed_on("batch-args in batch.yaml"):
            from_site = parse_options(site)
        own = [*stated, *parse_options(request.scheduler_args)]
        if request.name:
            own.append(Option("job-name", request.name))
        if request.exclusive:
            own.append(Option("exclusive"))
        if request.time_limit is not None:
            own.append(Option("time", format_duration(request.time_limit)))
        self._users = _overridden(self._unless_set(parse_options(request.directives)), own)
        defaults = _overridden(_DEFAULTS, defaults)
        self._default_name = value_of(defaults, "job-name")
        weak = _overridden(defaults, from_site)
        self._is_full_node = any(template.full_node for template in request.catalogue)
        if self._is_full_node:
            weak = _overridden(weak, _WHOLE_NODES)
        self.options = _overridden(self._unless_set(weak), self._users)
        for option in self.options:
            if option.name in _REFUSED:
                raise UsageError(f"--{option.name} cannot be passed on: {_REFUSED[option.name]}.")
        if value_of(own, "ntasks"):
            raise UsageError("the definition gives the count of tasks.")
        self._limits = {"": 0}  # on the memory for each CPU: the cluster's, and partitions'
        self.last_refusal = ""  # what sbatch has said of the last trial, if it failed
        self._task_cpus = request.most_cpus
        self.is_sized = False  # by `argv`, which has then chosen the memory option

    @property
    def job_name(self) -> str | None:
        name = self.value("job-name")
        return None if name == self._default_name and not self._request.name else name

    def has(self, name: str) -> bool:
        return any(option.name == name for option in self.options) or bool(self._variable(name))

    @property
    def clusters(self) -> list[str]:
        """The Slurm clusters that the job may go to, if any are named."""
        named = self.value("clusters")
        return named.split(",") if named else environment.named_clusters()

    def carry_warning(self, slurm: Configuration) -> warning.Wanted:
        """Have a batch job's `--signal` go to its launcher, and return what it is to send."""
        text = self.value("signal")
        if not text and slurm.preempts_by_signal:  # the default one would take the place of TERM
            return warning.Wanted()
        option, wanted = warning.carried(text) if text else (warning.DEFAULT, warning.Wanted())
        self.override(option)
        return wanted

    def override(self, *options: Option) -> None:
        self.options = _overridden(self.options, options)

    def value(self, name: str) -> str | None:
        return value_of(self.options, name) or self._variable(name)

    def ask_for_devices(self, slurm: Configuration, pools: Mapping[str, Pool]) -> None:
        """Before `argv`: add the GRES for the VMs, on the fewest hosts that Slurm would grant."""
        given, choices = self.options, list(gres.choices(self._request, pools, self.value))
        for choice in choices:
            self.options = _overridden(given, choice)
            if choice is not choices[-1]:  # of the last, the real request will say what is wrong
                self.argv(slurm)
                if self.try_out(self._chosen):
                    return

    def argv(self, slurm: Configuration) -> list[str]:
        self._limits, self._task_cpus = {"": slurm.memory_per_cpu}, self._request.most_cpus
        self.is_sized = slurm.counts_memory and self._may_choose_memory()
        if packed := self._packed():
            self._chosen, self._task_cpus = packed, 1
        else:
            self._chosen = self._memory() if self.is_sized else []
        return [self._program, *self._words(self._chosen, _DROPPED)]

    def argv_again(self) -> list[str]:
        """After `argv`: the command for a job that goes on where this one has stopped."""
        return [self._program, *self._words(self._chosen, (*_DROPPED, *_ONLY_AT_FIRST))]

    def _words(self, more: Sequence[Option], dropped: Sequence[str], cpus: int = 0) -> list[str]:
        request, cpus = self._request, cpus or self._task_cpus
        fixed = _overridden([Option("ntasks", str(len(request.templates())))], more)
        # Only if need be, since a script can see that it was given.
        if cpus > 1 or "cpus" in request.stated or self.has("cpus-per-task"):
            fixed.append(Option("cpus-per-task", str(cpus)))
        options = _overridden(self.options, fixed)
        return [word for option in options if option.name not in dropped for word in option.words]

    def _may_choose_memory(self) -> bool:
        """It may not if the user or the site has given an option for it."""
        request, is_stated = self._request, self._request.memory_per_cpu is not None
        chosen = self._users if is_stated or self._is_full_node else self.options
        if any(option.name in _MEMORY for option in chosen):
            return False
        if not is_stated and any(map(self._variable, _MEMORY)):
            return False
        templates = set(request.templates())  # host ranks alone take the site's default
        has_sizes = all(map(request.memory, templates)) or any(t.is_vm for t in templates)
        return has_sizes or (self._is_full_node and not is_stated)

    def _packed(self) -> list[Option] | None:
        """The options for VMs of different sizes, where they need not each be one task's."""
        if any(map(self.has, memory.BY_TASK)):
            return None
        try_out = partial(self.try_out, cpus=1)
        return unequal.choose(self._request, self.options, try_out, self.try_out, self.is_sized)

    def _memory(self) -> list[Option]:
        """The options that get the VMs their memory, with a task for each."""
        request = self._request
        if request.memory_per_cpu is None and self._is_full_node:
            return memory.whole_host(request, self.try_out)
        if self.has("overcommit"):  # Slurm then counts one CPU a host
            return [Option("mem", f"{memory_for(request, len(request.templates()))}M")]
        return memory.choose(request, self.options, self.try_out)

    def try_out(self, more: list[Option], cpus: int = 0) -> memory.Grant | None:
        """Ask what the job would get with more options. Nothing is submitted."""
        words = self._words(more, (*_DROPPED, *_NOT_TRIED), cpus)
        argv = ["sbatch", *words, "--test-only", "--wrap=:"]
        _, output, errors = commands.call(argv, environment.for_trial(self._program))
        if commands.NO_ANSWER.search(errors):
            raise commands.refusal("sbatch", errors)
        found = re.search(
            r"using ([0-9]+) processors on nodes (\S+) in partition (\S+)", output + errors
        )
        self.last_refusal = "" if found else errors
        if not found:
            return None
        if found[3] not in self._limits:
            own = commands.Slurm(next(iter(self.clusters), None)).memory_per_cpu(found[3])
            self._limits[found[3]] = self._limits[""] if own is None else own
        return memory.Grant(int(found[1]), len(parse_hosts(found[2])), self._limits[found[3]])

    def _variable(self, name: str) -> str | None:
        return _variable(self._program, name)

    def _unless_set(self, options: Sequence[Option]) -> list[Option]:
        return [o for o in options if not any(map(self._variable, _rivals(o.name)))]
