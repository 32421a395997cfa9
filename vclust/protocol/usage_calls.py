"""What a cluster's VMs use."""

from .calls import RankCall


class MeasureUsage(RankCall[None], frozen=True):
    pass
