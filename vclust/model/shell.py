"""How a line of shell is run: in bash where the rank has it, since that is what users write."""

import os
import re

BASH = ["/bin/bash", "--norc", "-c", "--"]
# dash reads `a &> b` as `a &` and `> b`, and so reports success whatever becomes of `a`.
_CHOOSE = f"""\
[ ! -x {BASH[0]} ] || exec {" ".join(BASH)} "$1"
case $1 in *'&>'*) [ -z "$(echo x &>/dev/null)" ] ||
    {{ echo 'there is no bash here, and sh misreads &>. Write: >FILE 2>&1' >&2; exit 126; }}
esac
exec /bin/sh -c -- "$1"
"""
ANY_SHELL = ["/bin/sh", "-c", _CHOOSE, "sh"]  # like BASH, it takes the line as one more argument
# mpirun would take the job's hosts from these, and its way to start processes.
SCHEDULERS_VARIABLES = (
    *("SLURM_", "PBS_", "PE_HOSTFILE", "SGE_ROOT", "LSB_", "HYDRA_", "I_MPI_HYDRA_BOOT"),
)

_DIRECTIVE = re.compile(r"#(DISBATCH|SBATCH|PBS|BSUB|HQ|SWARM|COBALT|MSUB|OAR|FLUX)\b|#\$\s+-")
_BACKGROUND = re.compile(r"""(?<![&\\])&(\s+#[^'"&]*)?\Z""")


def line_fault(line: str) -> str:
    """Why a task with this line would not do what its writer meant, or nothing."""
    if line.startswith("#"):
        if found := _DIRECTIVE.match(line):
            name = found[0].split()[0]
            return f"is a {name} directive, which vclust does not follow. Remove it"
    elif "&" in line and _BACKGROUND.search(line.rstrip()):
        return (
            "ends in &, so its task would succeed at once and stop the command. Remove the &: "
            "tasks run side by side without it"
        )
    return ""


def with_bash(argv: list[str]) -> list[str]:
    """For a rank that has this host's programs. dash would drop functions such as `module`."""
    return [*BASH, argv[-1]] if argv[:-1] == ANY_SHELL and os.access(BASH[0], os.X_OK) else argv


def shown(argv: list[str]) -> list[str]:
    """A command for a listing, without the choice of shell."""
    return ["/bin/sh", "-c", "--", argv[-1]] if argv[:-1] == ANY_SHELL else argv
