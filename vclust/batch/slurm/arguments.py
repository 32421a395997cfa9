"""What salloc and sbatch are asked for.

From weakest to strongest: vclust's defaults, the site's batch-args, a script's #SBATCH lines,
SBATCH_* or SALLOC_* variables, the command line.
"""

import os
from collections.abc import Sequence

from msgspec.structs import replace

from ...model.errors import UsageError, blamed_on
from ...model.request import Request
from ...model.scheduler_options import Option, parse_directives, parse_options, value_of
from ...model.units import format_duration, parse_size
from ..scheduled.placement import HOST_OVERHEAD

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
_WHOLE_NODES = (Option("exclusive"), Option("ntasks-per-node", "1"), Option("mem", "0"))
_DROPPED = ("quiet", "parsable")  # they would change the answer that vclust reads


def _rivals(name: str) -> Sequence[str]:
    return next((group for group in _RIVALS if name in group), (name,))


def _overridden(weak: Sequence[Option], strong: Sequence[Option]) -> list[Option]:
    taken = {name for option in strong for name in _rivals(option.name)}
    return [*(option for option in weak if option.name not in taken), *strong]


def _variable(program: str, name: str) -> str | None:
    suffix = _VARIABLES.get(name) or name.upper().replace("-", "_")
    return os.environ.get(f"{program.upper()}_{suffix}")


def refine(request: Request, script: bytes) -> Request:
    """Let a script's #SBATCH lines size the VMs, as the same options on the command line do."""
    directives = parse_directives(script)
    cpus = value_of(directives, "cpus-per-task")
    memory = value_of(directives, "mem-per-cpu")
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
    if memory is not None and request.memory_per_cpu is None and not is_overruled:
        request = replace(request, memory_per_cpu=parse_size(memory))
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
        weak = _overridden([Option("job-name", "vclust"), *defaults], from_site)
        if any(template.full_node for template in request.catalogue):
            weak = _overridden(weak, _WHOLE_NODES)
        self.options = _overridden(self._unless_set(weak), self._users)
        for option in self.options:
            if option.name in _REFUSED:
                raise UsageError(f"--{option.name} cannot be passed on: {_REFUSED[option.name]}.")
        if value_of(own, "ntasks"):
            raise UsageError("the definition gives the count of tasks.")

    @property
    def job_name(self) -> str | None:
        name = value_of(self.options, "job-name") or self._variable("job-name")
        return None if name == "vclust" and not self._request.name else name

    def has(self, name: str) -> bool:
        return any(option.name == name for option in self.options) or bool(self._variable(name))

    def argv(self, counts_memory: bool) -> list[str]:
        request = self._request
        fixed = [
            Option("ntasks", str(len(request.templates()))),
            Option("cpus-per-task", str(request.most_cpus)),
        ]
        options = _overridden(self.options, fixed + (self._memory() if counts_memory else []))
        return [self._program, *(w for o in options if o.name not in _DROPPED for w in o.words)]

    def _memory(self) -> list[Option]:
        """The memory option, which sizes each task for the largest VM, alone on its host."""
        request = self._request
        chosen = self.options if request.memory_per_cpu is None else self._users
        if any(option.name in _MEMORY for option in chosen):
            return []
        if request.memory_per_cpu is None and any(map(self._variable, _MEMORY)):
            return []
        templates = set(request.templates())
        if not all(map(request.memory, templates)) and not any(t.is_vm for t in templates):
            return []  # host ranks take the site's default
        largest = max(request.memory(template) + template.overhead for template in templates)
        if self.has("overcommit"):  # Slurm then counts one CPU a host
            return [Option("mem", f"{largest * len(request.templates()) + HOST_OVERHEAD}M")]
        return [Option("mem-per-cpu", f"{-(-(largest + HOST_OVERHEAD) // request.most_cpus)}M")]

    def _variable(self, name: str) -> str | None:
        return _variable(self._program, name)

    def _unless_set(self, options: Sequence[Option]) -> list[Option]:
        return [o for o in options if not any(map(self._variable, _rivals(o.name)))]
