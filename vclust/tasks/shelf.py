"""Which task logs a job has, for whoever asks after its end."""

from collections.abc import Sequence

from ..jobs.directory import JobDirectory
from ..system.records import read_record, write_record

_LIST = "task-logs.json"


def default_log(directory: JobDirectory) -> str:
    return str(directory.path / "tasks.jsonl")


def list_logs(directory: JobDirectory, paths: Sequence[str]) -> None:
    write_record(directory.path / _LIST, {"logs": paths})


def listed_logs(directory: JobDirectory) -> list[str]:
    return list((read_record(directory.path / _LIST) or {}).get("logs", ()))
