"""Follows a page of the manual as its reader does: by typing its blocks into a terminal."""

import os
import re
import shlex
import subprocess
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from .accounts import CHECKOUT, Account
from .lab.cluster import USERS
from .terminal import WIPE, Terminal

# A page, the start of a command on it, and why no test types that.
NOT_RUN = (
    ("install", "python3 -m venv", "It is for the next line"),
    ("install", "pip install .", "It needs a package index. install/test_packages.py runs pip"),
    ("slurm", "./bootstrap lab", "It needs sudo, and these tests are in such a lab already"),
)
CTRL_C, CTRL_D, CTRL_BRACKET = "\x03", "\x04", "\x1d"
_SHELL = {
    # Each prompt ends in two marks. They enclose the status, unless the command is unfinished.
    "PROMPT_COMMAND": r"PS1='\036$?\037' PS2='\036\037'",
    "HISTFILE": "",
    "INPUTRC": "/dev/null",
    "PAGER": "cat",
    "SHELL": "/bin/bash",
    "TERM": "xterm",
}
_ANSWER = re.compile(r"(.*?)(\(vclust [^)]*\) )?\x1e(\d*)\x1f", re.DOTALL)
_CONTROL = re.compile(r"\x1b\[[\d;?]*[a-zA-Z]|\r")


class Block(NamedTuple):
    section: str
    language: str
    text: str


def blocks_in(path):
    """A block without a language is a sample of output, and is left out."""
    section, found = "", []
    for match in re.finditer(r"(?ms)^## ([^\n]*)|^ *```(\w*)\n(.*?)^ *```", path.read_text()):
        section = match[1] or section
        if match[2]:
            found.append(Block(section, match[2], match[3]))
    return found


def blocks_of(page, sections=()):
    """Those of a guide, or the README's first. The section before the first heading is ""."""
    if page == "README":
        return blocks_in(CHECKOUT / "README.md")[:1]
    found = blocks_in(CHECKOUT / f"doc/guide/{page}.md")
    return [block for block in found if not sections or block.section in sections]


def lines_to_type(page, block):
    left_out = tuple(start for name, start, _ in NOT_RUN if name == page)
    return [line for line in block.text.splitlines() if not line.startswith(left_out)]


class Reader:
    """A command must succeed, unless its comment says "fails" or "Ctrl-C"."""

    def __init__(self, user, terminal, page, blocks, seconds):
        self.user, self.terminal, self.page = user, terminal, page
        self.unread, self._said, self._status = list(blocks), [], 0
        self._expect = partial(terminal.expect, seconds=seconds)
        terminal.resize(50, 300)
        self._expect("\x1f")

    def follow(self, count=None, dialogues=None):
        """Run the next blocks, or all that are left.

        `dialogues` has, for words of a command that waits for its user, each text to await and
        what to type then.
        """
        for _ in range(len(self.unread) if count is None else count):
            block = self.unread.pop(0)
            if block.language == "python":
                self.user.write("example.py", block.text)
                self.type(["python example.py"])
            else:
                assert block.language == "sh", block
                self.type(lines_to_type(self.page, block), dialogues)

    def take(self):
        """The text of the next block, which shows a file."""
        return self.unread.pop(0).text

    def type(self, lines, dialogues=None):
        command = ""
        for line in lines:
            command += line + "\n"
            start = len(self.terminal.seen)
            self.terminal.type(line + "\n")
            self._expect("\n")  # its echo
            for words, dialogue in (dialogues or {}).items():
                for awaited, typed in dialogue if words in line else ():
                    self._expect(awaited)
                    self.terminal.type(typed)
            self._expect("\x1f")
            output, job, status = _ANSWER.match(self.terminal.seen, start).groups()
            if status:
                self._check(command, output.replace(line, "", 1), int(status))
                assert job or "in that shell:" not in command, f"{command}opened no shell"
                command = ""
        assert not command, f"{command}is unfinished"

    def _check(self, command, output, status):
        comment = command.partition(" # ")[2]
        report = f"{self.page}: status {status} of\n{command}{output}"
        if command.split("#")[0].strip() in ("", "exit"):
            assert status == self._status, report
        elif "Ctrl-C" not in comment:
            assert bool(status) == ("fails" in comment), report
        self._status = status
        assert "Traceback" not in output or " -v" in command, report
        assert "internal error" not in output, report
        shown = (_CONTROL.sub("", it.rpartition(WIPE)[2]) for it in output.split("\n"))
        self._said.append((command, [line.strip() for line in shown if line.strip()]))

    def lines(self, words, index=-1):
        """What the last command with those words, or another of them, has left on the screen."""
        return [lines for command, lines in self._said if words in command][index]

    def screen(self):
        return [line for _, lines in self._said for line in lines]

    def text(self, words, index=-1):
        return "\n".join(self.lines(words, index))


@contextmanager
def reading(user, request, seconds=240):
    """A reader of what the test's mark `guide(PAGE, SECTION...)` names, who must follow it all."""
    page, *sections = request.node.get_closest_marker("guide").args
    with Terminal(user, "exec bash --norc", _SHELL) as terminal:
        reader = Reader(user, terminal, page, blocks_of(page, sections), seconds)
        yield reader
        assert not reader.unread
        terminal.type("exit 0\n")
        assert terminal.status() == 0


class LabUser:
    """alice on a lab's login node, in a directory of her own for one test."""

    account = Account("alice", USERS["alice"], USERS["alice"])

    def __init__(self, lab, directory):
        self.lab, self.directory, self.home = lab, directory, lab.home / directory
        lab.sh(f"mkdir {directory}")

    def write(self, name, text, mode=0o644):
        self.lab.write(os.path.join(self.directory, name), text, mode)

    def start(self, script, env, **streams):
        script = f"PATH=$PATH:/opt/vclust/bin; cd {shlex.quote(self.directory)}; {script}"
        argv = ["setsid", "--wait", "bash", "-c", script]
        return subprocess.Popen(self.lab.command("alice", argv, variables=env), **streams)
