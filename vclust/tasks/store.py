"""The tasks of a log that is only being read, in memory that does not grow with their number."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ..model.errors import VclustError
from ..model.tasks.task import MAX_ID, Options
from .task import Task

if TYPE_CHECKING:
    import sqlite3

IN_MEMORY = 5000
_PAGE = "SELECT options, fields FROM tasks WHERE id BETWEEN ? AND ? ORDER BY id LIMIT 500"


class TaskStore:
    """Tasks by id, as in a dictionary, but a task that has been changed must be put back.

    Past `IN_MEMORY` tasks it uses a temporary database, whose file has no name.
    """

    def __init__(self) -> None:
        self._recent: dict[int, Task] = {}
        self._database: sqlite3.Connection | None = None
        self._options: dict[int, Options] = {}  # those read lately, by their row

    def __setitem__(self, task_id: int, task: Task) -> None:
        self._recent[task_id] = task
        if len(self._recent) > IN_MEMORY:
            self._spill()

    def get(self, task_id: int) -> Task | None:
        if task_id in self._recent or not self._database:
            return self._recent.get(task_id)
        return next(iter(self._load(task_id, task_id)), None)

    def values(self, first: int = 0, last: int = MAX_ID) -> Iterator[Task]:
        """The tasks, in the order of their ids."""
        if not self._database:
            yield from [task for it, task in sorted(self._recent.items()) if first <= it <= last]
            return
        self._spill()
        while page := self._load(first, last):
            yield from page
            first = page[-1].id + 1

    def _spill(self) -> None:
        with self._opened() as database:
            rows: dict[int, int | None] = {id(it): row for row, it in self._options.items()}
            for task in self._recent.values():
                if id(task.options) not in rows:
                    added = database.execute(
                        "INSERT INTO options VALUES (?)", [pickle.dumps(task.options)]
                    )
                    rows[id(task.options)] = added.lastrowid
            database.executemany(
                "REPLACE INTO tasks VALUES (?, ?, ?)",
                (
                    (it.id, rows[id(it.options)], pickle.dumps(replace(it, options=None)))
                    for it in self._recent.values()
                ),
            )
        self._recent.clear()

    def _load(self, first: int, last: int) -> list[Task]:
        if len(self._options) > IN_MEMORY:
            self._options.clear()
        tasks = []
        with self._opened() as database:
            for row, fields in database.execute(_PAGE, (first, last)).fetchall():
                if row not in self._options:
                    found = database.execute("SELECT * FROM options WHERE rowid = ?", [row])
                    self._options[row] = pickle.loads(found.fetchone()[0])
                tasks.append(replace(pickle.loads(fields), options=self._options[row]))
        return tasks

    @contextmanager
    def _opened(self) -> Iterator["sqlite3.Connection"]:
        import sqlite3

        try:
            if not self._database:
                self._database = sqlite3.connect("")
                self._database.executescript(
                    "PRAGMA journal_mode = OFF; CREATE TABLE options (fields);"
                    "CREATE TABLE tasks (id INTEGER PRIMARY KEY, options, fields);"
                )
            yield self._database
        except sqlite3.OperationalError as error:
            raise VclustError(
                f"cannot sort the tasks in a temporary file: {error}.",
                "Set TMPDIR to another place.",
            ) from None
