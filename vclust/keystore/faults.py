"""The ways in which etcd refuses a request. Naming one does not load gRPC."""

from ..model.errors import Cause, Denied, Unreachable, VclustError


class EtcdAway(Unreachable):
    """etcd has not answered."""

    own_cause = Cause.ETCD


class Refused(VclustError):
    """etcd answered with an error that is about the request."""


class Rejected(Denied):
    """etcd answered with an error that is about who has sent the request."""


class EtcdFull(Refused, EtcdAway):
    """etcd has reached its quota. Until an admin frees space, that is as good as an outage."""
