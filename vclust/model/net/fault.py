"""A fault of a cluster's network."""

from typing import Literal

from msgspec import Struct

Kind = Literal["partition", "delay", "loss", "rate"]
Ranks = tuple[int, ...]


class NetFault(Struct, frozen=True, omit_defaults=True):
    """One fault of the network. Checkpoints store it."""

    kind: Kind
    sides: tuple[Ranks, ...] = ()  # of a partition
    is_one_way: bool = False  # only what the first side sends to the second is cut
    senders: Ranks = ()  # of any other kind
    receivers: Ranks = ()  # with none, all
    delay: float = 0  # seconds
    jitter: float = 0
    percent: float = 0
    rate: int = 0  # bits a second
    seed: int | None = None  # of a loss, or of a delay with jitter
    number: int = 0  # which its launcher gives it, for people
    token: str = ""  # no other fault has it, not even after a restore

    @property
    def ranks(self) -> set[int]:
        """All that it names."""
        return {*self.senders, *self.receivers, *(rank for side in self.sides for rank in side)}

    @property
    def limits_card(self) -> bool:
        """Whether it is a rate that all of a sender's frames share, and not one for each link."""
        return self.kind == "rate" and not self.receivers

    def overrides(self, earlier: "NetFault") -> bool:
        """Whether the earlier fault has no effect at all while this one lasts."""
        if self.kind == "partition" or self.kind != earlier.kind:
            return False
        if self.limits_card != earlier.limits_card or not {*earlier.senders} <= {*self.senders}:
            return False
        if not earlier.receivers:
            return not self.receivers
        return not self.receivers or {*earlier.receivers} <= {*self.receivers}
