"""The user's shell, with the job in its prompt."""

import os
import pwd
from pathlib import Path

from ..jobs.record import Job
from ..system.debug_log import ignored

# Start-up files set the prompt, so the label is added after those have run.
_BASH = """\
[ ! -r ~/.bashrc ] || . ~/.bashrc
_vclust_prompt() { case $PS1 in *"$VCLUST_PROMPT"*) ;; *) PS1=$VCLUST_PROMPT$PS1 ;; esac; }
PROMPT_COMMAND+=$'\\n_vclust_prompt'
"""
_ZSH_ENV = """\
_vclust_dir=$ZDOTDIR
if [[ -n $VCLUST_ZDOTDIR ]]; then ZDOTDIR=$VCLUST_ZDOTDIR; else unset ZDOTDIR; fi
[[ ! -r ${ZDOTDIR:-$HOME}/.zshenv ]] || source ${ZDOTDIR:-$HOME}/.zshenv
VCLUST_ZDOTDIR=$ZDOTDIR
ZDOTDIR=$_vclust_dir
"""
_ZSH_RC = """\
if [[ -n $VCLUST_ZDOTDIR ]]; then ZDOTDIR=$VCLUST_ZDOTDIR; else unset ZDOTDIR; fi
unset VCLUST_ZDOTDIR _vclust_dir
[[ ! -r ${ZDOTDIR:-$HOME}/.zshrc ]] || source ${ZDOTDIR:-$HOME}/.zshrc
_vclust_prompt() { [[ $PS1 == *"$VCLUST_PROMPT"* ]] || PS1=$VCLUST_PROMPT$PS1 }
precmd_functions+=(_vclust_prompt)
"""
_FISH = """\
functions --copy fish_prompt _vclust_prompt
function _vclust_return; return $argv[1]; end
function fish_prompt
    set -l last $status
    printf %s $VCLUST_PROMPT
    _vclust_return $last
    _vclust_prompt
end
"""


def interactive_shell(job: Job, scratch: Path, env: dict[str, str]) -> list[str]:
    """Return the arguments of the user's shell, and add what it needs to `env`."""
    shell = env.get("SHELL")
    with ignored(KeyError):
        shell = shell or pwd.getpwuid(os.getuid()).pw_shell
    shell = shell or "/bin/sh"
    label = env["VCLUST_PROMPT"] = f"(vclust {job.id}{f' {job.name}' if job.name else ''}) "
    kind = os.path.basename(shell)
    if kind == "bash":
        (scratch / "bashrc").write_text(_BASH)
        return [shell, "--rcfile", str(scratch / "bashrc")]
    if kind == "zsh":
        (scratch / ".zshenv").write_text(_ZSH_ENV)
        (scratch / ".zshrc").write_text(_ZSH_RC)
        env |= {"VCLUST_ZDOTDIR": env.get("ZDOTDIR", ""), "ZDOTDIR": str(scratch)}
    elif kind == "fish":
        return [shell, "--init-command", _FISH]
    else:
        env["PS1"] = label + env.get("PS1", "$ ")
    return [shell]
