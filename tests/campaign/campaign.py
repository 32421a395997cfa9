"""Rounds in one arena, and the verdict on each."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

from . import leftovers
from .arena import open_arena
from .checks import CHECKS, LATER_CHECKS
from .game import Game
from .plan import draw


class Verdict(NamedTuple):
    game: Game
    failures: list[str]
    recovered: list[tuple[str, str]]  # what was left until the manual's recovery
    logs: str


def play(arena, plan, label, settling=30):
    """An epilog and an idle etcd get `settling` seconds to finish."""
    game = Game(arena, plan, label)
    game.play()
    failures = [f"{check.__name__}: {text}" for check in CHECKS for text in check(game)]
    may_strand = any(it.kind.strands for it in game.faults)
    left, recovered = leftovers.find(arena, 8 if may_strand else settling), []
    if left and may_strand:
        leftovers.recover(arena)
        left, recovered = leftovers.find(arena, settling), left
    if not left and (later := _later_failures(game)) is not None:
        failures += later
        left = leftovers.find(arena, settling)
    failures += (f"leftovers: a {kind}, {thing}" for kind, thing in left)
    verdict = Verdict(game, failures, recovered, arena.take_logs())
    for player in () if failures else game.players:
        player.tidy()
    return verdict


def _later_failures(game):
    """What those checks find that start jobs of their own, or None if they had nothing to try."""
    before = sum(len(it.calls) for it in game.players)

    def check_one(player):
        return [f"{it.__name__}: {text}" for it in LATER_CHECKS for text in it(game, player)]

    with ThreadPoolExecutor() as pool:
        failures = [text for found in pool.map(check_one, game.players) for text in found]
    return failures if sum(len(it.calls) for it in game.players) > before else None


def rounds(name, seed, numbers):
    """A round that fails does not spoil the next, which gets a new arena."""
    numbers = iter(numbers)
    number = next(numbers, None)
    while number is not None:
        with closing(open_arena(name)) as arena:
            while number is not None:
                verdict = play(arena, draw(seed, name, number), f"{name}-{number}")
                yield verdict
                number = next(numbers, None)
                if verdict.failures:
                    break


def account(verdict):
    """All that a failed round's users saw, in order."""
    game = verdict.game
    start = min(min(player.entered.values()) for player in game.players)
    events = [(it.begun, it.ended, f"FAULT {it}") for it in game.faults]
    for player in game.players:
        for call in player.calls:
            text = f"{player.tag} {call.text:.70} -> {call.status} {call.err}"
            events.append((call.begun, call.ended, text))
    lines = (f"{a - start:6.1f} {b - start:6.1f} {text}" for a, b, text in sorted(events))
    plans = (f"{it.tag}: {it.plan}" for it in game.players)
    return "\n".join([*verdict.failures, *plans, *lines, verdict.logs])
