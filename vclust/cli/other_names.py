"""What other programs call vclust's commands, to suggest the one that was meant."""

from collections.abc import Collection

from ..model.errors import UsageError, closest
from ..model.text import quoted

_OF_COMMANDS = {
    "ps": "ls list jobs queue squeue qstat status",
    "show": "status info inspect describe",
    "alloc": "start up create new launch salloc",
    "batch": "submit sbatch qsub",
    "run": "exec srun",
    "run --pty -w vm0 -- sh": "shell sh",
    "cancel": "stop kill down rm delete destroy scancel qdel",
    "cp": "copy",
    "ckpt": "checkpoint",
    "alloc -r DIR": "restore",
    "alloc -f FILE": "compose",
    "image list": "images",
    "image build": "build",
    "image pull": "pull",
    "image import": "import",
    "vm display": "display",
    "vm dump": "dump",
    "vm monitor": "monitor monitor-cmd",
    "--version": "version",
}
# In a family, any word of a line may stand for the one that the family has.
_ALIKE = (
    "list ls ps status show",
    "show info inspect describe",
    "delete rm remove del",
    "cancel stop kill shutdown",
    "submit start run add",
    "take create save",
    "put set",
)


def no_such_command(family: str, word: str, known: Collection[str]) -> UsageError:
    """`family` is empty for a word that comes straight after `vclust`."""
    if family:
        alike = (it for line in _ALIKE if word in line.split() for it in line.split())
        meant = [it for it in alike if it in known][:1]
    else:
        meant = [command for command, words in _OF_COMMANDS.items() if word in words.split()]
    if not meant and (close := closest(word, known)):
        meant = [close]
    name, helper = f"{family} {word}".lstrip(), f"vclust {family}".rstrip()
    hint = f"Did you mean {' or '.join(map(repr, meant))}?" if meant else f"See `{helper} --help`."
    return UsageError(f"there is no command {quoted(name)}.", hint)
