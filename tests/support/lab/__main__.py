"""Runs COMMAND, or a shell, as an ordinary user on the login node of a new Slurm cluster."""

import argparse
import os
import re
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil

from vclust.system.spawn import shell_status

from . import profiles
from .cluster import Lab, LabError
from .software import prepare

MAX_NODES = 100
_ROOT_ADVICE = "`su - alice` makes you a user, and `on NODE COMMAND` runs a command on a node."
# With `bind`, only the lab's own view of each file system changes.
_PROTECT_MACHINE = """
for place in / /usr /var; do
    ! mountpoint -q $place || mount -o remount,bind,ro $place
done"""


def node_names(text):
    names = text.split(",")
    if not all(re.fullmatch(r"[A-Za-z][A-Za-z0-9-]{0,39}", name) for name in names):
        raise argparse.ArgumentTypeError("write names of letters, digits and '-', as in a,b,c")
    if len(set(names) - {"login"}) < len(names) or len(names) > MAX_NODES:
        raise argparse.ArgumentTypeError(f"give up to {MAX_NODES} different names, none 'login'")
    return names


def setting_names(text):
    try:
        profiles.chosen(text.split(","))
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None
    return text.split(",")


def existing_path(text):
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(text).absolute()


def parse(arguments):
    usage = "%(prog)s [OPTION...] [-- COMMAND...]"
    settings = "".join(f"\n  {name:17}{it.summary}" for name, it in profiles.SETTINGS.items())
    epilog = f"settings for --profile, of which production has all but the last two:{settings}"
    parser = argparse.ArgumentParser(
        "bootstrap lab", usage, __doc__, epilog, [], argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--profile",
        metavar="NAME,...",
        type=setting_names,
        action="extend",
        default=[],
        help="production, or some of the settings below",
    )
    parser.add_argument(
        "--real", action="store_true", help="hosts that are VMs: systemd, cgroup v2, NFS and KVM"
    )
    parser.add_argument("--nodes", type=node_names, default="a,b,c", help="the nodes' names")
    parser.add_argument(
        "--no-plugin", action="store_true", help="plain Slurm: no plugin, etcd or /etc/vclust"
    )
    parser.add_argument(
        "--copy",
        metavar="PATH",
        type=existing_path,
        action="append",
        default=[],
        help="copy a file or a directory to your home in the lab; repeatable",
    )
    parser.add_argument(
        "--root", action="store_true", help="be the lab's root, to try the admin's guide"
    )
    parser.add_argument("command", nargs="*", help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.real and (options.profile or options.nodes != ["a", "b", "c"]):
        parser.error("--real has nodes and settings of its own")
    if options.real and (options.copy or options.root):
        parser.error("--real takes neither --copy nor --root")
    return options


def run(lab, user, command):
    variables = {"TERM": os.environ["TERM"]} if "TERM" in os.environ else {}
    if not command and os.isatty(0):
        advice = _ROOT_ADVICE if user == "root" else "try `vclust alloc -N2 tiny:2`."
        sys.stderr.write(f"lab: {advice} `exit` removes the lab.\n")
        # A shell controls jobs only on a terminal whose process groups it can see.
        command = ["script", "--quiet", "--return", "--command", "bash", "/dev/null"]
    with subprocess.Popen(lab.command(user, command or ["bash"], variables=variables)) as child:

        def pass_on(number, _):
            for process in psutil.Process(child.pid).children():
                process.send_signal(number)

        signal.signal(signal.SIGTERM, pass_on)
        signal.signal(signal.SIGHUP, pass_on)
        signal.signal(signal.SIGINT, lambda *_: None)  # a terminal sends it to the command too
        return shell_status(child.wait())


def main():
    options = parse(sys.argv[1:])
    if options.real:
        rest = [*(["--no-plugin"] if options.no_plugin else []), "--", *options.command]
        os.execv(sys.executable, [sys.executable, "-m", "tests.support.real", *rest])
    try:
        prepare()
        if os.getuid():
            sys.stderr.write("lab: making users and mounts in namespaces takes sudo\n")
            os.execvp(
                "sudo", ["sudo", sys.executable, "-B", "-m", "tests.support.lab", *sys.argv[1:]]
            )
        with closing(Lab(options.nodes, not options.no_plugin, profile=options.profile)) as lab:
            user = "root" if options.root else "alice"
            for host in lab.hosts if options.root else ():
                lab.as_root(_PROTECT_MACHINE, host)
            for path in options.copy:
                lab.copy_in(path, user)
            return run(lab, user, options.command)
    except (LabError, OSError, subprocess.CalledProcessError) as error:
        sys.stderr.write(f"lab: {error}\n")
        return 125
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
