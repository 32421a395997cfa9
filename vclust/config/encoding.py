"""The one place where the bytes of a user's file become text."""

from ..system.text import decode as decode
from ..system.text import encode as encode
