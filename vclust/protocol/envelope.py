"""The RPC's wire format: one tagged JSON object a line.

A `Request` is answered by any number of `Progress`, and then by one `Reply` or `Failure`.
Several requests may be open on one connection. A `Note` gets no answer.
"""

from functools import cache
from typing import Any, Generic, TypeVar, cast, get_args, get_origin

from msgspec import Struct

from ..model.errors import (
    Busy,
    Cause,
    Denied,
    ErrorKind,
    Finished,
    Unreachable,
    UsageError,
    VclustError,
    cause_of,
)
from ..model.measure import Measure
from ..model.report import describe
from ..system import codec

Result = TypeVar("Result")
Update = TypeVar("Update")
T = TypeVar("T")

SIGN_OF_LIFE_SECONDS = 5
SILENCE_SECONDS = 60


class Message(Struct, frozen=True, tag=True, omit_defaults=True, forbid_unknown_fields=True):
    """Anything that one process tells another. Its class name is its tag."""


class Call(Message, Generic[Result, Update], frozen=True):
    """A message that asks for a `Result`, and may get `Update`s while it waits."""


class Notice(Message, frozen=True):
    """An update or an event that the user should read."""

    text: str


class Working(Message, frozen=True):
    """An update or an event that says what is being waited for."""

    text: str = ""
    measure: Measure | None = None  # in place of a text. A node agent's has no `what`


class Request(Message, frozen=True):
    id: int
    call: Any


class Cancel(Message, frozen=True):
    """The request is answered all the same, once what it had begun has been undone."""

    id: int


class Progress(Message, frozen=True):
    id: int  # 0, with no update, is a sign of life
    update: Any = None


class Reply(Message, frozen=True):
    id: int
    result: Any = None


class Failure(Message, frozen=True):
    id: int  # 0 refuses the whole connection
    kind: ErrorKind
    message: str
    hint: str = ""
    cause: Cause = Cause.OTHER

    @classmethod
    def of(cls, number: int, error: BaseException) -> "Failure":
        if isinstance(error, VclustError):
            return cls(number, error.kind, error.message, error.hint, error.cause)
        text = describe(error) if isinstance(error, OSError) else f"internal error: {error!r}"
        return cls(number, ErrorKind.FAILED, text, cause=cause_of(error))

    def error(self) -> VclustError:
        return error_for(self.kind, self.message, self.hint, self.cause)


class Note(Message, frozen=True):
    message: Any


Envelope = Request | Cancel | Progress | Reply | Failure | Note


def line(message: Message) -> bytes:
    return codec.encode(message) + b"\n"


def read(text: bytes, kind: type[T]) -> T:
    """A message from another of the job's processes."""
    try:
        return codec.decode(text, kind)
    except ValueError as error:
        raise _other_release(error) from None


def parse(text: bytes) -> Envelope:
    return read(text, cast("type[Envelope]", Envelope))


def unpack(value: object, kind: Any) -> Any:
    """What an envelope holds, as that type or union."""
    try:
        return codec.convert(value, kind)
    except ValueError as error:
        raise _other_release(error) from None


def result_of(call: Call[Result, Any], value: object) -> Result:
    return cast(Result, unpack(value, _answers(type(call))[0]))


def update_of(call: Call[Any, Update], value: object) -> Update:
    return cast(Update, unpack(value, _answers(type(call))[1]))


def _other_release(detail: ValueError) -> VclustError:
    return VclustError(
        f"the job was started by another release of vclust ({detail}).", "Use that one."
    )


@cache
def _answers(kind: Any) -> tuple[Any, ...]:
    """A call's result and update types. Its base may be a generic class that derives from Call."""
    base = kind.__orig_bases__[0]
    origin, arguments = get_origin(base), get_args(base)
    return arguments if origin is Call else get_args(origin.__orig_bases__[0][arguments])


def error_for(kind: ErrorKind, message: str, hint: str, cause: Cause) -> VclustError:
    classes = (VclustError, UsageError, Finished, Unreachable, Busy, Denied)
    return next(it for it in classes if it.kind is kind)(message, hint, cause)
