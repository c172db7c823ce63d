"""Values and their mutations are copied between the two processes of a code test."""

import collections
import datetime
import zoneinfo

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.tasks.harness_proxies import Peer


def make_peers():
    return Peer(first_id=0, relay=None, common_classes=()), Peer(first_id=1, relay=None, common_classes=())


def send_values(sender, receiver, *values):
    return receiver.decode_message(sender.encode_message(list(values)))


SCALARS = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.binary(), st.fractions(), st.decimals()),
    *(st.dates(), st.datetimes(), st.times(), st.timedeltas(), st.uuids()),
)
VALUES = st.recursive(
    SCALARS,
    lambda values: (
        st.lists(values) | st.tuples(values, values) | st.dictionaries(st.integers(), values) | st.sets(st.booleans())
    ),
)


@given(VALUES)
def test_builtin_value_is_copied_unchanged(value):
    assert repr(send_values(*make_peers(), value)) == repr([value])


@pytest.mark.parametrize(
    "value",
    [
        collections.deque([1], 3),
        collections.Counter("aab"),
        collections.defaultdict(list, a=[1]),
        collections.OrderedDict(a=1),
        collections.namedtuple("Point", "x y")(1, [2]),
        {"a": 1}.items(),
        range(1, 9, 2),
        datetime.datetime(2021, 3, 1, tzinfo=zoneinfo.ZoneInfo("UTC")),
        np.arange(6, dtype="f4").reshape(2, 3).T,
        np.array([None, "a"]),
        np.int16(3),
        pd.DataFrame({"k": ["a", "b"], "t": pd.to_datetime(["2020-01-01", None]), "v": [1, 2]}).set_index(["k", "v"]),
        pd.Series([1.5, None], index=["a", "b"], name="score"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_library_value_is_copied_unchanged(value):
    assert repr(send_values(*make_peers(), value)) == repr([value])


@given(st.lists(st.lists(st.integers()), min_size=1), st.integers())
def test_mutation_of_nested_argument_is_applied_to_original(rows, number):
    tester, candidate = make_peers()
    first_row = rows[0]
    expected = [[*first_row, number], *rows[1:]][::-1]
    (copy,) = send_values(tester, candidate, rows)
    copy[0].append(number)
    copy.reverse()
    (returned,) = send_values(candidate, tester, copy)
    assert rows == expected
    assert returned is rows
    assert rows[-1] is first_row


def test_shared_value_is_released_when_one_side_drops_it():
    tester, candidate = make_peers()
    inputs = [[[number]] for number in range(50)]
    for value in inputs:
        send_values(tester, candidate, value)
        send_values(candidate, tester, None)
    assert tester._shared == candidate._shared == {}
