"""etcd's users and roles. Only root gets this far."""

from typing import Any

from .. import keys
from ..connection import Connection, Refused
from ..operations import auth_pb2, rpc, span

READERS = "vclust"  # a role that every user has


class Accounts:
    """Each method changes only what is missing, since with JWT any change ends all tokens."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def roles_of(self, user: str) -> list[str] | None:
        """None if there is no such user."""
        reply = self._find("UserGet", rpc.AuthUserGetRequest(name=user))
        return None if reply is None else list(reply.roles)

    def has_role(self, role: str, reads: list[str], writes: list[str]) -> bool:
        return self._missing(role, reads, writes) == []

    def ensure_role(self, role: str, reads: list[str], writes: list[str]) -> None:
        if self._missing(role, reads, writes) is None:
            self._add("RoleAdd", rpc.AuthRoleAddRequest(name=role))
        for permission in self._missing(role, reads, writes) or ():
            request = rpc.AuthRoleGrantPermissionRequest(name=role, perm=permission)
            self._call("RoleGrantPermission", request)

    def ensure_user(self, user: str, password: str, roles: list[str]) -> None:
        held = self.roles_of(user)
        if held is None:
            self._add("UserAdd", rpc.AuthUserAddRequest(name=user, password=password))
        for role in roles:
            if role not in (held or ()):
                self._call("UserGrantRole", rpc.AuthUserGrantRoleRequest(user=user, role=role))

    def provision(self, user: str, password: str) -> None:
        """Their own role comes last, so having it means that all is in place."""
        name = keys.account_name(user)
        if name not in (self.roles_of(name) or ()):
            self.ensure_role(name, [keys.granted(user)], [keys.public(user), keys.private(user)])
            self.ensure_user(name, password, [READERS, name])

    def set_password(self, user: str, password: str) -> None:
        request = rpc.AuthUserChangePasswordRequest(name=user, password=password)
        self._call("UserChangePassword", request)

    def enable(self) -> None:
        self._call("AuthEnable", rpc.AuthEnableRequest())

    def _missing(self, role: str, reads: list[str], writes: list[str]) -> list[Any] | None:
        reply = self._find("RoleGet", rpc.AuthRoleGetRequest(role=role))
        if reply is None:
            return None
        kinds = ((auth_pb2.Permission.READ, reads), (auth_pb2.Permission.READWRITE, writes))
        wanted = [
            auth_pb2.Permission(permType=kind, **span(tree, tree=True))
            for kind, trees in kinds
            for tree in trees
        ]
        held = {(p.permType, p.key, p.range_end) for p in reply.perm}
        return [p for p in wanted if (p.permType, p.key, p.range_end) not in held]

    def _call(self, method: str, request: Any) -> Any:
        return self._connection.call(rpc.AuthStub, method, request)

    def _find(self, method: str, request: Any) -> Any:
        try:
            return self._call(method, request)
        except Refused as error:
            if "not found" not in str(error):
                raise
            return None

    def _add(self, method: str, request: Any) -> None:
        try:
            self._call(method, request)
        except Refused as error:
            if "already exists" not in str(error):
                raise
