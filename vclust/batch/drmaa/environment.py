"""What Grid Engine's and PBS's variables say of the present job."""

import os
import re
from collections.abc import Mapping

from ...config.encoding import decode
from ...model.errors import UsageError
from ...system.directories import host_name
from ...system.files import is_gone
from ...system.processes import unmarked_environment
from .host_files import Host, parse_nodefile, parse_pe_hostfile

Variables = Mapping[str, str]
_MAX_FILE_SIZE = 32 << 20
_HOST_FILES = {"PE_HOSTFILE": parse_pe_hostfile, "PBS_NODEFILE": parse_nodefile}
_JOB_FILES = (*_HOST_FILES, "SGE_JOB_SPOOL_DIR")
_OF_ONE_JOB = re.compile(
    r"JOB_(ID|NAME|SCRIPT)|PE|PE_HOSTFILE|N(SLOTS|HOSTS|QUEUES)|SGE_(JOB_SPOOL_DIR|TASK_.*|BINDING)"
    r"|PBS_(JOB.*|NODE.*|ARRAY.*|O_.*|ENVIRONMENT|TASKNUM)|TMP|TMPDIR"
)
_DEBIAN_ROOT = "/var/lib/gridengine"  # its commands assume this, and its library does not
_FOR_GUESTS = ("SGE_TASK_ID", "PBS_ARRAY_INDEX", "PBS_ARRAYID")


def grid_engine_root() -> str:
    """Where Grid Engine is installed, or nothing if there is no sign of it."""
    return os.environ.get("SGE_ROOT") or (_DEBIAN_ROOT if os.path.isdir(_DEBIAN_ROOT) else "")


def cell() -> str:
    """Which scheduler a session of this process would speak to, as far as its variables say."""
    if root := grid_engine_root():
        return os.path.join(os.path.realpath(root), os.environ.get("SGE_CELL") or "default")
    return "PBS"  # whose ids name their server


def is_in_job(env: Variables) -> bool:
    return any(map(env.get, _JOB_FILES))


def plain_id(native: str) -> str | None:
    """vclust's form of a scheduler's id: PBS's 7.server is 7, and its 7[2].server is 7_2."""
    match = re.fullmatch(r"([0-9]{1,12})(?:\[([0-9]{1,10})\])?(\.\S*)?", native)
    return "_".join(filter(None, match.groups()[:2])) if match else None


def native_id(env: Variables) -> str:
    is_pbs = env.get("PBS_NODEFILE") and not env.get("PE_HOSTFILE")
    return env.get("PBS_JOBID" if is_pbs else "JOB_ID", "") if is_in_job(env) else ""


def job_id(env: Variables) -> str | None:
    task = env.get("SGE_TASK_ID", "")  # "undefined" outside an array
    return plain_id(f"{native_id(env)}[{task}]" if task.isdecimal() else native_id(env))


def has_ended(env: Variables) -> bool:
    """Whether the job's files are gone. Schedulers remove them even if they miss processes."""
    return is_gone(next(filter(None, map(env.get, _JOB_FILES))))


def hosts(env: Variables) -> list[Host]:
    for variable, parse in _HOST_FILES.items():
        if path := env.get(variable):
            try:
                with open(path, "rb") as file:
                    data = file.read(_MAX_FILE_SIZE + 1)
                if len(data) > _MAX_FILE_SIZE:
                    raise UsageError(f"it is past the limit of {_MAX_FILE_SIZE >> 20} MiB.")
                return parse(decode(data))
            except ValueError as error:
                raise UsageError(f"{variable} ({path}) {error}.") from None
            except OSError as error:
                raise UsageError(
                    f"cannot read {path}, which {variable} names: {error.strerror}.",
                    "Run this on the job's first host while the job lasts, or unset the variable.",
                ) from None
            except UsageError as error:
                raise UsageError(f"{path} ({variable}): {error}") from None
    if env.get("NHOSTS", "1") != "1":
        raise UsageError("PE_HOSTFILE is not set here.", "Run this from the job's own script.")
    slots = env.get("NSLOTS", "")
    return [Host(host_name(), int(slots) if re.fullmatch("[0-9]{1,5}", slots) else 1, 0)]


def for_guests(env: Variables) -> dict[str, str]:
    return {name: env[name] for name in _FOR_GUESTS if env.get(name, "").isdecimal()}


def for_submission() -> dict[str, str]:
    """The environment of a submitted job, without the hosts of any job that this is in."""
    env = unmarked_environment()
    dropped = {"VCLUST_JOB_ID", "VCLUST_JOB_NAME"}
    dropped.update(filter(_OF_ONE_JOB.fullmatch, env if is_in_job(env) else ()))
    return {name: value for name, value in env.items() if name not in dropped}
