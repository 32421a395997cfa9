"""Rounds in one arena, and the verdict on each."""

from contextlib import closing
from typing import NamedTuple

from . import leftovers
from .arena import Arena
from .checks import CHECKS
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
    failures += (f"leftovers: a {kind}, {thing}" for kind, thing in left)
    return Verdict(game, failures, recovered, arena.take_logs())


def rounds(name, seed, numbers):
    """A round that fails does not spoil the next, which gets a new arena."""
    numbers = iter(numbers)
    number = next(numbers, None)
    while number is not None:
        with closing(Arena(name)) as arena:
            while number is not None:
                verdict = play(arena, draw(seed, arena, number), f"{name}-{number}")
                yield verdict
                number = next(numbers, None)
                if verdict.failures:
                    break


def account(verdict):
    """All that a failed round's users saw, in order."""
    game = verdict.game
    start = min(player.entered["starting"] for player in game.players)
    events = [(it.begun, it.ended, f"FAULT {it}") for it in game.faults]
    for player in game.players:
        for call in player.calls:
            text = f"{player.tag} {call.text:.70} -> {call.status} {call.err}"
            events.append((call.begun, call.ended, text))
    lines = (f"{a - start:6.1f} {b - start:6.1f} {text}" for a, b, text in sorted(events))
    return "\n".join([*verdict.failures, *lines, verdict.logs])
