"""A command on a real pseudo-terminal."""

import ctypes
import locale
import os
import select
import shlex
import termios
import time

from hypothesis import strategies as st

WIPE = "\r\x1b[K"


def texts(most=120):
    """With wide letters, marks that take no room, and control characters."""
    letters = "ab /é漢字ｗ한\u1112\u1161\u11ab😀\u0301\u0e31\u200d\x1b\n\t\udcff"
    pieces = st.text(st.sampled_from(letters), max_size=6)
    return st.builds(lambda it, times: (it * times)[:most], pieces, st.integers(1, 30))


def columns(text):
    """How many a terminal gives that text, by libc."""
    earlier = locale.setlocale(locale.LC_CTYPE)
    locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
    try:
        width = ctypes.CDLL(None).wcswidth(ctypes.c_wchar_p(text), ctypes.c_size_t(len(text)))
    finally:
        locale.setlocale(locale.LC_CTYPE, earlier)
    assert width >= 0, text
    return width


class Terminal:
    def __init__(self, user, script, env=None):
        self.master, self.slave = os.openpty()
        os.fchown(self.slave, user.account.uid, -1)
        self.resize(24, 80)
        self.seen = self._unread = ""
        # A session's leader gets a controlling terminal by opening one.
        attach = f'exec <>"{os.ttyname(self.slave)}"; exec bash -c {shlex.quote(script)}'
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.slave)
        self.process = user.start(attach, env, **streams)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.hang_up()

    def hang_up(self):
        if self.master is not None:
            os.close(self.slave)
            os.close(self.master)
            self.master = None

    def resize(self, rows, columns):
        termios.tcsetwinsize(self.master, (rows, columns))

    def mode(self):
        return termios.tcgetattr(self.slave)

    def type(self, text):
        os.write(self.master, text.encode())

    def expect(self, text, seconds=60):
        deadline = time.monotonic() + seconds
        while text not in self._unread:
            left = max(0, deadline - time.monotonic())
            assert select.select([self.master], [], [], left)[0], f"no {text!r} in {self.seen!r}"
            data = os.read(self.master, 65536).decode(errors="replace")
            if "\x1b[0c" in data:  # fish 4 waits to be told what the terminal is
                self.type("\x1b[?62c")
            self._unread += data
            self.seen += data
        self._unread = self._unread.partition(text)[2]

    def screen(self):
        """The lines that are left of all that was seen, as the terminal would show them."""
        return [line.rpartition(WIPE)[2] for line in self.seen.split("\r\n")]

    def frames(self):
        """All that was drawn, and then wiped."""
        return [it for line in self.seen.split("\r\n") for it in line.split(WIPE)[:-1] if it]

    def status(self):
        return self.process.wait(60)
