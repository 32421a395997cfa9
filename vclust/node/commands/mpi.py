"""An MPI task: mpirun in its first rank, with a remote shell that needs no sshd.

That shell is a script which asks a relay beside it, and the relay asks this node agent. Both need
only `sh`. A guest can reach no rank in this way but those of its own task.
"""

import asyncio
import os
from contextlib import suppress

from msgspec.structs import replace

from ...checkpoints.work import KeptAttempt, KeptMpi, MpiPart
from ...guest import wire
from ...guest.command import LOST, NOT_STARTED, Command, Result
from ...guest.link import Link
from ...guest.wire import NUMBER, Kind, Payload
from ...jobs.routes import open_routes
from ...model.definition import vm_name
from ...model.errors import VclustError
from ...model.shell import SCHEDULERS_VARIABLES
from ...model.tasks.task import MAX_WORD
from ...protocol.streams import CommandEnded, RunCommand
from ...system import codec
from .attempt import Attempt
from .background import BackgroundCommand, marked, new_key
from .joinable import WINDOW

# Arguments: pairs of a VM and its slots. It writes its directory and then each request, all ended
# by NUL, and reads lines with a request's number and status.
_RELAY = r"""
PATH=$PATH:/.vclust/bin
dir=$(mktemp -u "${TMPDIR:-/tmp}/vclust-mpi.$$.XXXXXX") || exit
remove() { trap '' TERM PIPE; rm -rf "$dir"; }
trap 'remove; exit 1' TERM PIPE
trap remove EXIT
mkdir -m 700 "$dir" && cd "$dir" && mkfifo requests || exit
while [ $# != 0 ]; do
    left=$2
    while [ "$left" != 0 ]; do echo "$1"; left=$((left - 1)); done
    shift 2
done >machines
cat >rsh <<'END' && chmod +x rsh || exit
#!/bin/sh
PATH=$PATH:/.vclust/bin
while :; do case $1 in -*) shift ;; *) break ;; esac; done
cd "${0%/*}" && mkfifo $$.status && exec 3<>$$.status || exit 255
vm=$1; shift
printf %s "$*" >$$.command
echo "$$ $vm" >requests
read -r status <&3
rm -f $$.status $$.command
exit "${status:-255}"
END
exec 3<>requests
printf '%s\0' "$dir"
while read -r pid vm; do printf '%s %s ' "$pid" "$vm"; cat "$pid.command"; printf '\0'; done <&3 &
while read -r pid status; do echo "$status" 1<>"$pid.status"; done
kill $!
"""
_PARTS_A_SLOT = 2
_MAX_REFUSALS = 100
_END_SECONDS = 10  # beyond the grace period


def _variables(directory: str) -> dict[str, str]:
    """The variables that make MPICH, Intel MPI, and Open MPI 4 and 5 use the remote shell."""
    rsh = f"{directory}/rsh"
    return {
        "VCLUST_MACHINEFILE": f"{directory}/machines",
        "VCLUST_RSH": rsh,
        "HYDRA_LAUNCHER": "rsh",
        "HYDRA_LAUNCHER_EXEC": rsh,
        "I_MPI_HYDRA_BOOTSTRAP": "rsh",
        "I_MPI_HYDRA_BOOTSTRAP_EXEC": rsh,
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_plm_rsh_agent": rsh,
        "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
        "OMPI_MCA_orte_leave_session_attached": "1",
        "OMPI_MCA_hwloc_base_binding_policy": "none",
        "PRTE_MCA_plm_ssh_agent": rsh,
        "PRTE_MCA_plm_ssh_no_tree_spawn": "1",
        "PRTE_MCA_prte_leave_session_attached": "1",
        "PRTE_MCA_hwloc_default_binding_policy": "none",
    }


class MpiAttempt(Attempt):
    _result: Result | None = None  # mpirun's
    _relay_result: Result | None = None

    def _launch(self, command: Command) -> None:
        env = (command.caller_env or {}).items()
        kept = {name: it for name, it in env if not name.startswith(SCHEDULERS_VARIABLES)}
        self._command_of_task = command._replace(caller_env=kept)
        self._slots = {vm_name(rank): (rank, cores) for rank, cores in self._order.shares}
        self._unread = self._error_text = b""
        self._parts: dict[asyncio.Task[None], MpiPart] = {}
        self._links: dict[MpiPart, Link] = {}
        self._directory = ""  # the relay's, once it has said so
        self._cpu_time, self._peak_memory, self._refusals = 0.0, 0, 0
        pairs = (word for vm, (_, cores) in self._slots.items() for word in (vm, str(cores)))
        relay = self._plain(["/bin/sh", "-c", _RELAY, "sh", *pairs], 1)._replace(has_input=True)
        name = f"relay {self._order.run}"
        relay = marked(relay, f"relay-{self._key}")
        self._relay = BackgroundCommand(self._rank, name, relay, self._hear, self._on_relay_end)
        if self._order.kept and self._order.kept.mpi:
            self._take_up(self._order.kept.mpi)
        else:
            self._relay.start()

    def keep(self) -> KeptAttempt:
        results, usage = (self._result, self._relay_result), (self._cpu_time, self._peak_memory)
        mpi = KeptMpi(self._directory, self._unread, (*self._parts.values(),), *results, *usage)
        return replace(super().keep(), mpi=mpi)

    def _take_up(self, kept: KeptMpi) -> None:
        self._unread, self._directory = kept.unread, kept.directory
        self._result, self._relay_result = kept.result, kept.relay_result
        self._cpu_time, self._peak_memory = kept.cpu_time, kept.peak_memory
        for part in kept.parts:
            self._start_part(part)
        if kept.directory and not kept.result:
            self._start_mpirun(kept.directory)
        if not kept.relay_result:
            self._relay.start()
        self._conclude_if_done()

    def _plain(self, argv: list[str], cores: int) -> Command:
        return self._command_of_task._replace(
            argv=argv, cores=cores, timeout=None, terminal=None, has_input=False, is_merged=False
        )

    def _hear(self, kind: Kind, data: Payload) -> Payload:
        if kind is Kind.STDERR:
            self._error_text = (self._error_text + data)[-300:]
            return b""
        *messages, self._unread = (self._unread + data).split(b"\0")
        if len(self._unread) > MAX_WORD:
            self._unread = b""
            self._stop(Result(NOT_STARTED, 125, "mpirun's remote command is too long"))
        for message in map(os.fsdecode, messages):
            if self._verdict or self._result:
                break
            if self._main:
                self._on_request(*[*message.split(" ", 2), "", ""][:3])
            else:
                self._start_mpirun(message)
        return b""

    def _start_mpirun(self, directory: str) -> None:
        self._directory = directory
        command, slots = self._command_of_task, str(self._options.command.cores)
        mpirun = [
            word.replace("%{slots}", slots).replace("%{machinefile}", f"{directory}/machines")
            for word in self._options.mpirun
        ]
        env = _variables(directory) | command.env
        self._command_of_task = command._replace(env=env)
        super()._launch(command._replace(argv=mpirun + command.argv, env=env))

    def _on_request(self, number: str, vm: str, line: str) -> None:
        if vm in self._slots and len(self._parts) < _PARTS_A_SLOT * self._options.command.cores:
            self._start_part(MpiPart(number[:10], *self._slots[vm], line, new_key()))
        else:
            self._record(Kind.STDERR, f"vclust: this task has no free slot in {vm!r}\n".encode())
            self._answer(number[:10], 255)
            self._refusals += 1
            if self._refusals > _MAX_REFUSALS:
                self._stop(Result.lost("mpirun keeps asking for VMs that the task does not have"))

    def _answer(self, number: str, status: int) -> None:
        if len(line := os.fsencode(f"{number} {status}\n")) <= self._relay.room:
            self._relay.tell(Kind.STDIN, line)

    def _start_part(self, part: MpiPart) -> None:
        self._parts[task := asyncio.create_task(self._run_part(part))] = part
        task.add_done_callback(self._on_part_end)

    async def _run_part(self, part: MpiPart) -> None:
        rank = part.rank
        try:
            connection = (await asyncio.to_thread(open_routes, self._node.job, [rank]))[0][1]
        except (VclustError, OSError) as error:
            connection = f"cannot be reached: {error}"
        if isinstance(connection, str):
            result = Result.lost(connection)
        else:
            result = await self._converse(connection.detach(), part)
        self._count(result)
        if result.outcome == LOST:
            self._note_loss(result, rank, True)
            self._stop(result)
        self._answer(part.number, result.status)

    async def _converse(self, fd: int, part: MpiPart) -> Result:
        loop, rank = asyncio.get_running_loop(), part.rank
        command = marked(self._plain(["/bin/sh", "-c", part.line], part.cores), part.key)
        ended: asyncio.Future[Result] = loop.create_future()

        def on_frame(kind: Kind, _: int, payload: Payload) -> None:
            if kind in wire.STREAMS:
                self._record(kind, payload)
                link.send(Kind.CREDIT, rank, NUMBER.pack(len(payload)))
            elif kind is Kind.PING:
                link.send(kind, rank)
            elif kind is Kind.RESULT:
                last = codec.decode(bytes(payload), CommandEnded)
                self._has_peer_panicked |= last.is_panic
                end(last.result)

        def end(result: Result) -> None:
            with suppress(asyncio.InvalidStateError):
                ended.set_result(result)

        lost = Result.lost("was lost, with its node agent")
        link = Link(loop, fd, wire.Decoder(wire.MAX_REPLY), on_frame, lambda _: end(lost))
        link.send(Kind.RUN, rank, codec.encode(RunCommand([rank], WINDOW, command)))
        self._links[part] = link
        if self._result:
            self._stop_part(part)
        try:
            return await ended
        finally:
            self._links.pop(part).close()

    def _stop_part(self, part: MpiPart) -> None:
        self._links[part].send(Kind.STOP, part.rank, wire.encode({"grace": self._node.plan.grace}))

    def _stop(self, verdict: Result) -> None:
        if not self._result or verdict.outcome != LOST or self._result.status:
            super()._stop(verdict)
        if not self._main and not self._has_ended:
            self._relay.stop(self._node.plan.grace)

    def _note_loss(self, result: Result, rank: int, has_begun: bool) -> None:
        if not self._result or self._result.status:  # else mpirun has all that it wanted
            super()._note_loss(result, rank, has_begun)

    def _on_exit(self, result: Result) -> None:
        self._note_loss(result, self.rank_number, True)
        self._result, grace = result, self._node.plan.grace
        for part in self._links:
            self._stop_part(part)
        for task in self._parts:
            asyncio.get_running_loop().call_later(grace + _END_SECONDS, task.cancel)
        self._relay.stop(grace)
        self._conclude_if_done()

    def _on_relay_end(self, result: Result) -> None:
        self._relay_result = result
        if not self._directory:
            self._note_loss(result, self.rank_number, self._relay.has_begun)
            why = result.reason or self._error_text.decode(errors="replace").strip()
            refusal = Result(NOT_STARTED, 126, f"cannot prepare for mpirun: {why}")
            self._result = result if result.outcome == LOST else refusal
        self._conclude_if_done()

    def _on_part_end(self, part: "asyncio.Task[None]") -> None:
        del self._parts[part]
        self._conclude_if_done()

    def _conclude_if_done(self) -> None:
        if self._result and self._relay_result and not self._parts and not self._has_ended:
            self._count(self._result)
            usage = self._cpu_time, self._peak_memory
            self._conclude(Result(*self._result[:3], *usage))

    def _count(self, result: Result) -> None:
        self._cpu_time += result.cpu_time or 0
        self._peak_memory = max(self._peak_memory, result.peak_memory or 0)
