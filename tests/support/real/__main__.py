"""Runs COMMAND, or a shell, as an ordinary user on the login node of a Slurm site made of VMs."""

import argparse
import os
import signal
import subprocess
import sys
from contextlib import closing

from tests.support.lab.cluster import LabError
from vclust.system.spawn import shell_status

from .hosts import RealLab


def parse(arguments):
    usage = "%(prog)s [--no-plugin] [-- COMMAND...]"
    parser = argparse.ArgumentParser("bootstrap lab --real", usage, __doc__)
    parser.add_argument(
        "--no-plugin", action="store_true", help="plain Slurm: no plugin, and no etcd of the site's"
    )
    parser.add_argument("command", nargs="*", help=argparse.SUPPRESS)
    return parser.parse_args(arguments)


def run(lab, command):
    options = []
    if not command and os.isatty(0):
        sys.stderr.write("lab: try `sinfo` and `vclust alloc -N2 tiny:2`. `exit` ends the lab.\n")
        options = ["--pty"]
    with subprocess.Popen(lab.command("alice", command or ["bash"], options=options)) as child:
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda number, _: child.send_signal(number))
        signal.signal(signal.SIGINT, lambda *_: None)  # a terminal sends it to the command too
        return shell_status(child.wait())


def main():
    options = parse(sys.argv[1:])
    if os.getuid():
        sys.stderr.write("lab: building the hosts' image takes sudo\n")
        os.execvp("sudo", ["sudo", sys.executable, "-B", "-m", __package__, *sys.argv[1:]])
    try:
        with closing(RealLab()) as lab:
            lab.set_up_slurm(plugin=not options.no_plugin)
            return run(lab, options.command)
    except (LabError, OSError, subprocess.CalledProcessError) as error:
        sys.stderr.write(f"lab: {error}\n")
        return 125
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
