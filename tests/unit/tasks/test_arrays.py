"""The indexes of `task submit --array`."""

import io
import json
from contextlib import suppress

import pytest
from hypothesis import given, strategies as st

from vclust.api.arguments import checked_array
from vclust.model.errors import UsageError
from vclust.model.tasks.array import Array, parse_array
from vclust.model.tasks.task import MAX_ID
from vclust.tasks.log import History

from .test_task_input import LOG


@pytest.mark.parametrize(
    ("text", "array"),
    [
        ("0-15:4", Array([0, 4, 8, 12])),
        ("0,6,16-18", Array([0, 6, 16, 17, 18])),
        ("0-2%4", Array([0, 1, 2], 4)),
        ("[9, 1-4:2,3]%1", Array([1, 3, 9], 1)),
    ],
)
def test_indexes_are_written_as_for_sbatch(text, array):
    assert parse_array(text) == array


@pytest.mark.parametrize(
    "text", ["", "5-1", "1-5:0", "1-", "-1", "1,", "1:2", "1..5", "%4", "1-5%", "1%2%3", "\u0663"]
)
def test_other_text_is_refused_with_the_forms(text):
    with pytest.raises(UsageError, match=r"is not a list of indexes\. Write 1-100"):
        parse_array(text)


@pytest.mark.parametrize(
    ("indexes", "fault"),
    [
        ("1-5%0", "at a time must be"),
        ("0-999999999", "limit of 1,000,000"),
        ([-1], "an index must be"),
        ([1.5], "an index must be"),
        (100, r"Write range\(100\)"),
    ],
)
def test_an_array_that_cannot_be_names_its_fault(indexes, fault):
    with pytest.raises(UsageError, match=fault):
        checked_array(indexes, None)


@given(st.text("0129-:,%[] \n", max_size=7))
def test_any_text_gives_rising_indexes_or_a_refusal(text):
    with suppress(UsageError):
        indexes = parse_array(text).indexes
        assert indexes == sorted(set(indexes)) and 0 <= indexes[0] <= indexes[-1] < MAX_ID
        assert parse_array(",".join(map(str, indexes[:50]))).indexes == indexes[:50]


@pytest.mark.parametrize("index", ["../x", -1, 1.5])
def test_a_logs_index_that_is_none_is_damage(index):
    line = json.dumps({"event": "submit", "id": 9, "command": "true", "index": index})
    with pytest.raises(UsageError, match="is damaged"):
        History("log", {}).take(io.BytesIO(LOG + line.encode()))
