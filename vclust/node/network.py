"""What a launcher can ask of one host's switches."""

import asyncio

from ..model.errors import UsageError, VclustError
from ..network.forwarder import Forwarder
from ..protocol.envelope import Notice
from ..protocol.net_calls import HostNetCalls, SetNetwork
from ..system.debug_log import ignored
from .rank import Node


def start_switches(node: Node, host: str) -> Forwarder:
    """Start a switch for each of the cluster's networks that is not the site's."""
    used = {link.number for member in node.roster.members for link in member.links}
    network = Forwarder(numbers := used - set(range(len(node.networks))))
    if numbers and node.placement.host_count > 1:
        from ..network.layout import Layout

        layouts = {number: Layout(node.roster, node.placement, number) for number in numbers}
        network.span(host, layouts, lambda text: node.tell(Notice(text)))
    network.set_faults(node.plan.faults)
    return network


async def carry_out(node: Node, network: Forwarder | None, call: HostNetCalls) -> list[object]:
    if not network:
        return []
    if not isinstance(call, SetNetwork):
        captured = await network.take_captured(call.number)
        return [captured] if captured else []
    if node.networks and (call.faults or call.captures):
        raise await asyncio.to_thread(needs_own_switch, "network faults and captures")
    await network.obey(call, lambda rank: (it.number for it in node.roster.members[rank].links))
    return []


def needs_own_switch(what: str) -> UsageError:
    """The error for a job that is on a site's network, which names a resource set that is not."""
    from ..config.networks import sets_without_networks
    from ..config.site_networks import RESOURCES_FILE

    names = []
    with ignored(VclustError, OSError):
        names = sets_without_networks()
    hint = (
        f"Start the job with `--resource-set {names[0]}`."
        if names
        else f"Ask an admin to add `encrypted: {{networks: []}}` to {RESOURCES_FILE}, and start "
        "the job with `--resource-set encrypted`."
    )
    return UsageError(
        f"{what} need vclust's own switch, and this job is on the site's kernel network.", hint
    )
