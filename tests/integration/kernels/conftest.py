from tests.support.guests import bare

__all__ = ["bare"]
