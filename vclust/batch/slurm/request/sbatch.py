"""Submits a job whose script is a launcher."""

import re
import shlex
import time
from collections.abc import Sequence
from pathlib import Path

from ....jobs.directory import JobDirectory
from ....model.errors import Finished, SchedulerAway, Unreachable
from ....model.report import Reporter
from ....system import spawn
from ....system.debug_log import ignored
from ....system.files import write_atomically
from .. import commands, environment

_SEARCH_SECONDS = 30
# A shell drops or changes variables, such as bash's exported functions, and so does Python. So the
# launcher is handed the environment as Slurm made it.
_SCRIPT = """\
#!/bin/sh
directory={directory}
if [ ! -d "$directory" ]; then
    echo "vclust: the job directory $directory is not on storage that $SLURMD_NODENAME shares." \\
        "Set job-dir in config.yaml, or VCLUST_JOB_DIR, to a place that is." >&2
    exit 125
fi
exec {launcher} slurm "$directory" 3 "$@" 3<<END
$(command -p base64 /proc/$$/environ)
END
"""


def submit(
    argv: Sequence[str], directory: JobDirectory, reporter: Reporter, words: Sequence[str] = ()
) -> tuple[str, str | None]:
    """Submit a job, once. Return its id, and the Slurm cluster that took it if sbatch names one.

    `words` are more arguments for its launcher.
    """
    script, launcher = directory.path / "launcher.sh", shlex.join(spawn.module("vclust.launcher"))
    text = _SCRIPT.format(directory=shlex.quote(str(directory.path)), launcher=launcher)
    write_atomically(script, text.encode(errors="surrogateescape"), durable=False)
    status, output, errors = commands.call(
        [*argv, "--parsable", str(script), *words], environment.for_submission()
    )
    if answer := re.search(r"^([0-9]+)(?:;([\w.-]+))?$", output, re.M):
        for line in errors.splitlines():
            reporter.notice(line)
        return answer[1], answer[2]
    if "--test-only" in argv and not status:
        raise Finished(errors.strip())
    if commands.NO_ANSWER.search(errors) and "Unable to contact" not in errors:
        reporter.progress("sbatch timed out; looking for the job")
        return _search(script, errors, words), None
    raise commands.refusal("sbatch", errors or output)


def _search(script: Path, errors: str, words: Sequence[str]) -> str:
    """Look in the queue for a job whose sbatch timed out. slurmctld may yet take it."""
    deadline, pause = time.monotonic() + _SEARCH_SECONDS, 0.5
    while True:
        with ignored(Unreachable):
            for row in commands.Slurm().queue():
                is_new = not words or row.state == "PENDING"  # else it is the job that submits it
                if script.parent.name in row.command and is_new:
                    return row.id.partition("_")[0]
        if time.monotonic() + pause > deadline:
            raise SchedulerAway(
                f"sbatch got no answer, and the job did not appear within {_SEARCH_SECONDS} s.",
                f"Look at squeue before you submit it again. sbatch said{commands.said(errors)}",
            )
        time.sleep(pause)
        pause *= 2
