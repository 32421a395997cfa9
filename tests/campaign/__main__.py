"""A fault campaign: python -m tests.campaign --help."""

import argparse
import itertools
import os
import re
import sys
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from math import inf

from tests.support.lab.software import prepare

from .arena import ARENAS
from .campaign import account, rounds
from .faults import KINDS

_VERBS = ("image pull", "image build", "vclust ckpt", "vclust rewind", " -r ")


def _parse():
    parser = argparse.ArgumentParser("./bootstrap campaign", description="Inject faults.")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=500, help="stop once so many have hit")
    parser.add_argument("--minutes", type=float, default=inf, help="begin no round after that")
    parser.add_argument("--only", action="append", choices=ARENAS, help="this arena")
    parser.add_argument("--round", action="append", type=int, help="only this round")
    parser.add_argument("--at-once", type=int, default=3, help="how many arenas play at a time")
    return parser.parse_args()


def _table(verdicts):
    counts = defaultdict(Counter)
    for game, failures, *_ in verdicts:
        for fault, row in ((it, row) for it in game.faults for row in (it.plan.kind, "All")):
            stage = {"resting": "running", "over": "ending"}.get(fault.stage, fault.stage)
            counts[row].update([game.arena.name, stage, "all", *["failed"] * bool(failures)])
    columns = (*ARENAS, "preparing", "starting", "running", "ending", "all", "failed")
    print("| Fault |", " | ".join(columns), "|\n|---" + "|---" * len(columns) + "|")
    for row in (*KINDS, "All"):
        print(f"| {row} |", " | ".join(str(counts[row][column]) for column in columns), "|")


def _totals(verdicts):
    players = [(it.game, player) for it in verdicts for player in it.game.players]
    outlived = sum(
        any(
            re.search("etcd|quorum", fault.plan.kind) is not None
            and player.sightings[0].call.ended < fault.begun
            and fault.ended < player.sightings[-1].call.begun
            for fault in game.faults
        )
        for game, player in players
        if player.sightings and player.plan.guest != "host"
    )
    print(
        f"\n{len(verdicts)} rounds, {sum(bool(it.failures) for it in verdicts)} failed;",
        f"{len(players)} jobs, {sum(len(it.calls) for _, it in players)} commands,",
        f"{sum(len(getattr(it, 'accepted', ())) for _, it in players)} tasks;",
        f"{outlived} jobs with VMs seen both before and after an etcd outage.",
    )
    done = Counter(
        verb
        for _, player in players
        for call in player.calls
        for verb in _VERBS
        if verb in call.text and call.status == 0
    )
    print(
        f"Jobs by guest: {dict(Counter(it.plan.guest for _, it in players))};",
        f"by work: {dict(Counter(it.plan.work for _, it in players))}.\nSucceeded: {dict(done)}.",
        f"Records synced: {dict(Counter(it[0] for _, player in players for it in player.synced))}.",
    )
    kinds = Counter(kind for it in verdicts for kind in dict(it.recovered))
    print(f"{sum(bool(it.recovered) for it in verdicts)} rounds needed recovery, for {dict(kinds)}")


def main():
    options, verdicts, begun = _parse(), [], time.monotonic()
    if os.getuid():
        sys.exit("campaign: its namespaces need root.")
    prepare()

    def is_short():
        is_early = time.monotonic() - begun < 60 * options.minutes
        return is_early and sum(len(it.game.faults) for it in verdicts) < options.faults

    turns = threading.Semaphore(options.at_once)

    def in_turn(numbers):
        for number in numbers:
            with turns:
                if not options.round and not is_short():
                    return
                yield number
            time.sleep(0.1)  # for another arena to take the turn

    def run(name):
        numbers = options.round or itertools.count()
        for verdict in rounds(name, options.seed, in_turn(numbers)):
            verdicts.append(verdict)
            game, at = verdict.game, time.monotonic() - begun
            said = f"FAILED\n{account(verdict)}" if verdict.failures else "ok"
            said += "".join(f"\n  recovered: a {kind}, {it}" for kind, it in verdict.recovered[:8])
            kinds = ", ".join(it.plan.kind for it in game.faults)
            print(f"{at:.0f} s, {game.label} ({kinds}): {said}", file=sys.stderr)

    with ThreadPoolExecutor(len(ARENAS)) as pool:
        for arena in [pool.submit(run, name) for name in options.only or ARENAS]:
            arena.result()
    _table(verdicts)
    _totals(verdicts)
    return any(it.failures for it in verdicts)


sys.exit(main())
