"""What must hold after a round. Each check yields what it finds wrong."""

import itertools
import json
import re
from collections import Counter

# How a command says that its job or rank has gone. The job's record must then say why.
_CONSEQUENCE = "was lost|is lost|has ended|is ending|[0-9] (lost|failed)|cannot be reached"
_BUG = re.compile(r"Traceback|internal error|\wError\(")
_REFUSAL = re.compile("already named|cores needed are free")
_KILLED = 137


def _fatal(game, player):
    return [it for it in game.faults_of(player) if it.may_end(player)]


def _names(faults, text):
    return any(it.kind.cause and re.search(it.kind.cause, text) for it in faults)


def _was_refused(game, player):
    """For a name or a core that another job of the round had asked for."""
    plan, rivals = player.plan, [it.plan for it in game.players if it is not player]
    is_contested = any(
        it.name == plan.name or "exclusive" in it.options + plan.options for it in rivals
    )
    return is_contested and not player.id and bool(_REFUSAL.search(player.start_call.err))


def _is_explained(game, player, call):
    faults = game.faults_of(player)
    if call.status == _KILLED:  # an attached job's client is its launcher
        return any(re.match("SIGKILL (client|launcher)", it.plan.kind) for it in faults)
    if call is player.start_call and _was_refused(game, player):
        return True
    causes = [
        it
        for it in faults
        if it.may_disturb(call) or (it.may_end(player) and it.begun <= call.ended)
    ]
    is_later = call is not player.start_call
    return _names(causes, call.err) or bool(
        causes and is_later and re.search(_CONSEQUENCE, call.err)
    )


def _is_as_planned(player):
    result = player.result or {}
    return (result.get("state"), result.get("reason")) == (
        ("completed", "") if player.plan.style == "attached" else ("cancelled", "it was cancelled")
    )


def commands(game):
    """Each has ended in time, and each failure names a fault that can have caused it."""
    for player in game.players:
        for call in player.calls:
            what = f"{player.tag}: `{call.text:.60}`"
            has_answered = call.status == 0 or (call.text.startswith("vclust wait") and call.out)
            is_released = call is player.start_call and game.has_left_stopped(player)
            if call.status is None:
                yield f"{what} passed its deadline"
            elif _BUG.search(call.err):
                yield f"{what} showed a bug: {call.err}"
            elif not (has_answered or is_released or _is_explained(game, player, call)):
                yield f"{what} gave {call.status} and named no cause: {call.err}"
        is_odd = player.result and not _is_as_planned(player)
        reason = player.result["reason"] if is_odd else ""
        if is_odd and not (game.has_left_stopped(player) or _names(_fatal(game, player), reason)):
            yield f"{player.tag}: its record names no cause: {reason!r}"


def bystanders(game):
    """A job that no fault may end has kept its very ranks, and has ended as its user chose."""
    for player in game.players:
        if _fatal(game, player) or _was_refused(game, player):
            continue
        if not player.id and any(
            it.may_disturb(player.start_call) for it in game.faults_of(player)
        ):
            continue
        if "resting" not in player.entered or not _is_as_planned(player):
            yield f"{player.tag} was harmed: it ended as {player.result}"
        elif len({it.ranks for it in player.sightings}) != 1:
            yield f"{player.tag} was harmed: its ranks changed"


def _holdings(game, player):
    """What no other job may have had meanwhile."""
    arena, plan = game.arena, player.plan
    held = {f"the network id {n}" for it in player.sightings for n in it.network_ids}
    if not arena.is_slurm:  # Slurm hands out cores, and allows a name twice
        held.add(f"{plan.user}'s name {plan.name}")
        if "exclusive" in plan.options:
            scope = "" if arena.is_site else f"{plan.user}'s "
            held.add(f"{scope}CPUs {player.sightings[0].cpus:#b}")
    return held


def doubles(game):
    for player in (it for it in game.players if it.id):
        # With no site, each user of one machine counts for themselves.
        key = player.id, game.arena.name == "local" and player.plan.user
        if (first := game.arena.given_ids.setdefault(key, player.tag)) != player.tag:
            yield f"{first} and {player.tag} both got the id {player.id}"
    for pair in itertools.combinations((it for it in game.players if it.sightings), 2):
        since = max(it.sightings[0].call.ended for it in pair)
        if since < min(it.sightings[-1].call.begun for it in pair):
            for thing in _holdings(game, pair[0]) & _holdings(game, pair[1]):
                yield f"{pair[0].tag} and {pair[1].tag} both held {thing}"


def _may_lose_its_log(game, player):
    """Its launcher may have been killed, also by Slurm or `cancel`, or unable to write."""
    return any(
        re.match("SIGKILL (client|launcher|slurmstepd)|SIGSTOP launcher|full disk", it.plan.kind)
        for it in game.faults_of(player)
    )


def tasks(game):
    """The log is read as it stands, and as vclust reads it."""
    for player in (it for it in game.players if it.accepted):
        home = game.arena.root_of() / "home" / player.plan.user
        lines = (home / f"{player.tag}.jsonl").read_text().split("\n")[:-1]
        events = list(map(json.loads, lines))
        results = Counter(it["id"] for it in events if it["event"] == "result")
        # The closing line is the result of what a job's end cuts short. A reader takes a log that
        # lacks it for a dead launcher's, and gives those tasks their result itself.
        may_lack = events[-1]["event"] == "close" or _may_lose_its_log(game, player)
        script = f"vclust task list --json --log {player.tag}.jsonl"
        listed = game.arena.json(script, user=player.plan.user, host=game.arena.desk)
        final = Counter(it["id"] for it in listed if it["state"] not in ("pending", "running"))
        counts = (0, 1) if may_lack else (1,)
        if odd := [n for n in player.accepted if results[n] not in counts or final[n] != 1]:
            yield f"{player.tag}: the tasks {odd} do not have exactly one final result"
        if not any(
            it.may_end(player) or it.plan.kind == "full disk" for it in game.faults_of(player)
        ):
            runs = Counter(map(int, (home / f"{player.tag}.ran").read_text().split()))
            good = {it["id"] for it in listed if it["state"] == "succeeded"}
            if odd := [n for n in player.accepted if runs[n] != 1 or n not in good]:
                yield f"{player.tag}: the tasks {odd} did not run once and succeed"
        if player.has_seen_success and (odd := [n for n in player.accepted if not results[n]]):
            yield f"{player.tag}: the tasks {odd} were reported done, and the log lacks them"


CHECKS = (commands, bystanders, doubles, tasks)
