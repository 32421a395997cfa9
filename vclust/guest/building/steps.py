"""The agent's command `vclust:build`. Trees come on its stdin, and leave on its stdout."""

import json
import os

from ..programs import run
from . import disk, trees
from .accounts import account_of
from .orders import SCRATCH, Placement, Process, Selection, StepMount
from .placing import Placer, make_directories
from .running import run_step


def perform(kind: str, order: str) -> None:
    """Carry out one order. `kind` is that of the image: `container` or `cloud`."""
    os.umask(0o022)
    is_cloud = kind == "cloud"
    with open(0, "rb", trees.CHUNK) as stdin, open(1, "wb", trees.CHUNK) as stdout:
        match json.loads(order):
            case ["copy", placement]:
                with disk.mounted(is_cloud), disk.entered():
                    Placer(Placement(*placement), stdin).place()
            case ["make-directory", path, user]:
                with disk.mounted(is_cloud), disk.entered():
                    if not os.path.isdir(path):
                        make_directories(path, account_of(user)[:2] if user else None)
            case ["run", process, mounts]:
                with disk.mounted(is_cloud):
                    status = run_step(Process(*process), [StepMount(*m) for m in mounts], is_cloud)
                os._exit(status)
            case ["send", selection]:
                with disk.mounted(is_cloud):
                    trees.send(trees.Tree(disk.ROOT), Selection(*selection), stdout)
            case ["send-scratch", name] if os.path.exists(f"{SCRATCH}/{name}"):
                trees.send(trees.Tree(SCRATCH), Selection((name,)), stdout)
            case ["fill-scratch", name]:
                if os.path.lexists(path := f"{SCRATCH}/{name}"):
                    run("rm", "-rf", path)
                with disk.entered(SCRATCH):
                    Placer(Placement(f"/{name}"), stdin, is_exact=True).place()
