"""What must hold after a round. Each check yields what it finds wrong."""

import itertools
import json
import re
from collections import Counter

from vclust.model.errors import Cause

from . import ledger
from .works import LongScript, Saver, Script, Sweep

# How a command says that its job or rank has gone. The job's record must then say why.
_CONSEQUENCES = {Cause.JOB_ENDING, Cause.VM_LOST}
_REFUSALS = {Cause.NAME_TAKEN, Cause.CORES_TAKEN}
_KILLED = 137


def _fatal(game, player):
    return [it for it in game.faults_of(player) if it.may_end(player)]


def _causes(faults):
    return {cause for it in faults for cause in it.causes}


def _was_refused(game, player):
    """For a name or a core that another job of the round had asked for."""
    plan, rivals = player.plan, [it.plan for it in game.players if it is not player]
    is_contested = any(
        it.name == plan.name or "exclusive" in it.options + plan.options for it in rivals
    )
    is_refused = player.start_call and player.start_call.causes & _REFUSALS
    return is_contested and not player.id and bool(is_refused)


def _is_explained(game, player, call):
    faults = game.faults_of(player)
    if call.status == _KILLED:  # an attached job's client is its launcher, and so is a build's
        return any(re.match("SIGKILL (client|launcher)", it.plan.kind) for it in faults)
    if call is player.start_call and _was_refused(game, player):
        return True
    near = [
        it
        for it in faults
        if it.may_disturb(call) or (it.may_end(player) and it.begun <= call.ended)
    ]
    follows = _CONSEQUENCES if near and call is not player.start_call else set()
    return bool(call.causes & (_causes(near) | follows))


def commands(game):
    """Each has ended in time, and each failure has the cause of a fault that can explain it."""
    for player in game.players:
        for call in player.calls:
            what = f"{player.tag}: `{call.text:.60}`"
            has_answered = call.status == 0 or ("wait --json" in call.text and call.out)
            is_released = call.is_cut_short or (
                call is player.start_call and game.has_left_stopped(player)
            )
            if call.status is None:
                yield f"{what} passed its deadline"
            elif Cause.BUG in call.causes or "Traceback" in call.err:
                yield f"{what} showed a bug: {call.err}"
            elif not (has_answered or is_released or _is_explained(game, player, call)):
                yield f"{what} gave {call.status}, with no fitting cause: {call.err}"
        if player.result and not player.is_as_planned:
            cause, reason = player.result["cause"], player.result["reason"]
            is_released = game.has_left_stopped(player) and cause == Cause.CANCELLED
            if not is_released and cause not in _causes(_fatal(game, player)):
                yield f"{player.tag}: its record has no fitting cause: {cause}, {reason!r}"


def bystanders(game):
    """A job that no fault may end has kept its very ranks, and has ended as its user chose."""
    for player in game.players:
        fatal = _fatal(game, player)
        # A job that saves itself outlasts a requeue.
        if fatal and all(it.plan.kind == "scontrol requeue" for it in fatal):
            if not player.is_as_planned:
                yield f"{player.tag} has not gone on after a requeue: it ended as {player.result}"
            continue
        if fatal or _was_refused(game, player):
            continue
        is_unstarted = player.start_call and not player.id
        if is_unstarted and any(it.may_disturb(player.start_call) for it in game.faults_of(player)):
            continue
        if player.harm:
            yield f"{player.tag} was harmed: {player.harm}"


def _holdings(game, player):
    """What no other job may have had meanwhile."""
    arena, plan = game.arena, player.plan
    held = {f"the network id {n}" for it in player.sightings for n in it.network_ids}
    if not arena.is_scheduled:  # a scheduler hands out cores, and allows a name twice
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
    """Its launcher may have been killed, also by a scheduler or `cancel`, or unable to write."""
    kinds = "SIGKILL (client|launcher|slurmstepd|sge_shepherd)|SIGSTOP launcher|full disk|qdel"
    return any(re.match(kinds, it.plan.kind) for it in game.faults_of(player))


def _sweeps(game):
    return (it for it in game.players if isinstance(it, Sweep) and it.accepted)


def _task_events(player):
    lines = (player.directory / "tasks.jsonl").read_text().split("\n")[:-1]
    return list(map(json.loads, lines))


def _runs(player):
    path = player.directory / "ran"
    return Counter(map(int, re.findall(r"^\d+$", path.read_text() if path.exists() else "", re.M)))


def tasks(game):
    """The log is read as it stands, and as vclust reads it."""
    for player in _sweeps(game):
        events = _task_events(player)
        results = Counter(it["id"] for it in events if it["event"] == "result")
        # The closing line is the result of what a job's end cuts short. A reader takes a log that
        # lacks it for a dead launcher's, and gives those tasks their result itself.
        may_lack = events[-1]["event"] == "close" or _may_lose_its_log(game, player)
        script = f"vclust task list --json --log {player.tag}/tasks.jsonl"
        listed = game.arena.json(script, user=player.plan.user, host=game.arena.desk)
        final = Counter(it["id"] for it in listed if it["state"] not in ("pending", "running"))
        counts = (0, 1) if may_lack else (1,)
        if odd := [n for n in player.accepted if results[n] not in counts or final[n] != 1]:
            yield f"{player.tag}: the tasks {odd} do not have exactly one final result"
        if not any(
            it.may_end(player) or it.plan.kind == "full disk" for it in game.faults_of(player)
        ):
            runs, good = _runs(player), {it["id"] for it in listed if it["state"] == "succeeded"}
            if odd := [n for n in player.accepted if runs[n] != 1 or n not in good]:
                yield f"{player.tag}: the tasks {odd} did not run once and succeed"


def successes(game):
    """Whatever the faults, a success has all of its work to show."""
    for player in _sweeps(game):
        logged = {it["id"] for it in _task_events(player) if it["event"] == "result"}
        is_completed = player.result and player.result["state"] == "completed"
        if (player.has_seen_success or is_completed) and (odd := player.accepted - logged):
            yield f"{player.tag}: the tasks {sorted(odd)} were reported done, and are not logged"
        if player.has_seen_success and (odd := player.accepted - _runs(player).keys()):
            yield f"{player.tag}: the tasks {sorted(odd)} were reported done, and have no output"
    for player in game.players:
        has_succeeded = player.result and player.result["exit_status"] == 0
        if isinstance(player, Script) and has_succeeded and player.missing_steps:
            yield f"{player.tag} has succeeded without the steps {player.missing_steps}"
        yield from (f"{player.tag}: {text}" for text in player.wrong)


def ledgers(game):
    """Whatever the faults, each record that a guest has synced is in the host's file."""
    for player in game.players:
        planned = set(itertools.product(player.plan.stores, player.writing_ranks))
        is_undisturbed = not any(it.causes for it in game.faults_of(player))
        missing = planned - {(store, rank) for store, rank, _ in player.synced}
        if missing and is_undisturbed and not _was_refused(game, player):
            yield f"{player.tag} has synced nothing to {sorted(missing)}"
        lost = [it for it in player.synced if not ledger.is_kept(player.directory, player.tag, *it)]
        for store, count in Counter(store for store, *_ in lost).items():
            yield f"{player.tag}: its {store} lacks {count} records that were synced"


def checkpoints(game, player):
    """One that was reported saved restores, with all that it should hold."""
    on_hosts = f"-t 9 {'-N2' if game.arena.is_slurm else ''} -r {player.tag}/ck"
    seconds = 2 * game.plan.deadline
    if isinstance(player, Saver) and player.saved_turn:
        start = player.call(f"vclust alloc --detach {on_hosts}", seconds=seconds)
        if start.status != 0:
            yield f"{player.tag}: its checkpoint does not restore: {start.err}"
            return
        shown = json.loads(player.call(f"vclust show --json {start.out}").out)
        count = sum(vm["state"] == "running" for vm in shown["vms"])
        found = player.call(player.in_vms("cat /turn", start.out))
        player.call(f"vclust cancel {start.out}")
        turns = {*map(int, re.findall(r"\d+$", found.out, re.M))}
        # A VM that had failed is off in the checkpoint too.
        may_lack = {Cause.QEMU} & _causes(_fatal(game, player))
        is_whole = len(found.out.splitlines()) == count and (may_lack or count == player.plan.count)
        if not is_whole or len(turns) > 1 or min(turns, default=0) < player.saved_turn:
            yield f"{player.tag}: turn {player.saved_turn} was saved, and it restores {found.out!r}"
    elif isinstance(player, LongScript) and player.missing_steps and player.has_reported_a_save:
        call = player.call(f"vclust batch --wait {on_hosts}", seconds=seconds)
        if call.status != 0:
            yield f"{player.tag}: its checkpoint does not restore: {call.err}"
        elif player.missing_steps:
            yield f"{player.tag} has gone on without the steps {player.missing_steps}"


CHECKS = (commands, bystanders, doubles, tasks, successes, ledgers)
LATER_CHECKS = (checkpoints,)  # these start jobs, so they wait until leftovers have been looked for
