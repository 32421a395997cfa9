"""etcd's users and roles, which only root changes."""

from typing import Any

from ..connection import Connection, Fault
from ..faults import Refused
from ..operations import auth_pb2, rpc, span

READERS = "vclust"  # a role that every user has


class Accounts:
    """Makes users and roles. Ask first what is missing, since with JWT a change ends all tokens."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def roles_of(self, user: str) -> list[str] | None:
        """The roles of a user, or None if there is no such user."""
        reply = self.call("UserGet", rpc.AuthUserGetRequest(name=user), Fault.NOT_FOUND)
        return None if reply is None else list(reply.roles)

    def add_role(self, role: str, trees: list[str], may_write: bool) -> None:
        self.call("RoleAdd", rpc.AuthRoleAddRequest(name=role), Fault.EXISTS)
        for tree in trees:
            grant = rpc.AuthRoleGrantPermissionRequest(name=role, perm=permission(tree, may_write))
            self.call("RoleGrantPermission", grant)

    def add_user(self, user: str, password: str, roles: list[str]) -> None:
        self.call("UserAdd", rpc.AuthUserAddRequest(name=user, password=password), Fault.EXISTS)
        for role in roles:
            self.grant(user, role)

    def grant(self, user: str, role: str) -> None:
        self.call("UserGrantRole", rpc.AuthUserGrantRoleRequest(user=user, role=role))

    def delete_role(self, role: str) -> None:
        self.call("RoleDelete", rpc.AuthRoleDeleteRequest(role=role), Fault.NOT_FOUND)

    def set_password(self, user: str, password: str) -> None:
        request = rpc.AuthUserChangePasswordRequest(name=user, password=password)
        self.call("UserChangePassword", request)

    def call(self, method: str, request: Any, harmless: Fault | None = None) -> Any:
        """Call etcd's service of accounts. Return None if it answers with the harmless fault."""
        try:
            return self._connection.call(rpc.AuthStub, method, request)
        except Refused:
            if not harmless or not harmless.is_in(self._connection.last_fault):
                raise
            return None


def permission(tree: str, may_write: bool) -> Any:
    kind = auth_pb2.Permission.READWRITE if may_write else auth_pb2.Permission.READ
    return auth_pb2.Permission(permType=kind, **span(tree, tree=True))
