"""Explaining failures. It is imported early, since little can be once a limit has been met."""

from ..system.limits import named as name_limits

__all__ = ["name_limits"]
