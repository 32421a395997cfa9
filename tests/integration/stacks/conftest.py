from tests.support.stacks import owner

__all__ = ["owner"]
