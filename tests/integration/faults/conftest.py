from tests.support.guests import bare
from tests.support.stacks import owner

__all__ = ["bare", "owner"]
