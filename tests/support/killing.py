"""Kills a launcher or a node agent at an exact stage of a checkpoint, which no signal could hit."""

STAGES = (
    *("CheckVms", "PrepareVms", "HoldVms", "CaptureVms", "WriteVms", "SealFiles"),
    *("commit", "RetireVms"),
)
# A sitecustomize.py. The file ~/kill has a victim and a stage, and is used once. The victim dies a
# moment after the stage has begun: the launcher itself, or the node agent that has the last VM.
HOOK = """
import os, pathlib, sys
if "vclust.launcher" in sys.orig_argv:
    import threading
    from vclust.checkpoints import store
    from vclust.launcher.links import Links
    order, links = pathlib.Path.home() / "kill", []

    def kill(victim):
        if victim == "launcher":
            os.kill(os.getpid(), 9)
        (order.with_name("victim")).write_text(list(links[-1]._endpoints)[-1])
        while order.with_name("victim").exists():  # the test does it, on that host
            threading.Event().wait(0.01)

    def reach(stage):
        words = order.read_text().split() if order.exists() else []
        if words[1:] == [stage]:
            order.unlink()
            timer = threading.Timer(0.02, kill, words[:1])
            timer.start()
            return timer

    def ask(self, call, *rest, real=Links.ask):
        links.append(self)
        timer = reach(type(call).__name__)
        async def run():
            try:
                return await real(self, call, *rest)
            finally:
                if timer:
                    timer.join()
        return run()

    def commit(*arguments, real=store.commit):
        if timer := reach("commit"):
            timer.join()
        return real(*arguments)

    Links.ask, store.commit = ask, commit
"""
# Another one. With the file ~/hold, a save that has been written makes ~/held, and never finishes.
HOLD_SEAL = """
import pathlib, sys
if "vclust.launcher" in sys.orig_argv:
    import asyncio
    from vclust.launcher.links import Links

    async def ask(self, call, *rest, real=Links.ask):
        if type(call).__name__ == "SealFiles" and (pathlib.Path.home() / "hold").exists():
            (pathlib.Path.home() / "held").touch()
            await asyncio.Event().wait()
        return await real(self, call, *rest)

    Links.ask = ask
"""
