"""Several processes on the same records."""

from contextlib import suppress

import pytest

import tastore
from tastore import records
from tastore._kernel import IS_COMPILED
from tests.faults.injection import Fault, calls_of, intercepted
from tests.faults.processes import Child, isolated, together
from tests.records.samples import (
    FIELDS,
    RAW_FIELDS,
    assert_record,
    assert_records,
    raw_record,
    record,
)


def claim_keys(rank, path):
    ds, won = records.create(path, FIELDS, key="name", if_exists="open"), []
    for number in range(100):
        try:
            ds.append(record(3 * number + rank, f"key {number}"))
            won.append(3 * number + rank)
        except tastore.AlreadyWrittenError:
            pass
        if number % 40 == 10 * rank:
            ds.flush()
    return won, int(ds.by_key.setdefault("last", record(900 + rank, "last"))["label"])


def test_a_key_goes_to_one_of_the_processes_that_race_for_it(path):
    wins, lasts = zip(*isolated(together, 3, claim_keys, path), strict=True)
    tags, ds = sorted(tag for won in wins for tag in won), records.open(path)
    assert [tag // 3 for tag in tags] == list(range(100)) and len(ds) == 101
    assert_records(ds[:100], [record(tag, f"key {tag // 3}") for tag in tags])
    assert set(lasts) == {int(ds.by_key["last"]["label"])}


def act(rank, path, make):
    ds, counts = records.open(path, "r+"), []
    for tag in range(rank, 600, 2):
        counts.append(ds.append(make(tag)))
        if tag % 100 == rank:
            ds.flush()
        latest = ds[-4:]
        assert_records(latest, [make(int(label)) for label in latest["label"]])
        assert_record(first := ds[0], make(int(first["label"])))
    return counts


@pytest.mark.parametrize("capacity", [None, 7])
@pytest.mark.parametrize(("fields", "make"), [(FIELDS, record), (RAW_FIELDS, raw_record)])
def test_two_actors_never_pair_the_fields_of_different_steps(path, capacity, fields, make):
    ds = records.create(path, fields, capacity=capacity)
    tags = {
        count: 2 * step + rank
        for rank, counts in enumerate(isolated(together, 2, act, path, make))
        for step, count in enumerate(counts)
    }
    assert sorted(tags) == list(range(600)) and ds.appended == 600
    for count in range(600 - len(ds), 600):
        assert_record(ds[count % len(ds)], make(tags[count]))


def strike_each_call_of_an_append(path, capacity):
    """The handle has appended before, so the kernel runs the whole op by itself."""
    ds = records.create(path, RAW_FIELDS, capacity=capacity)
    ds.extend(map(raw_record, range(4)))

    def append():
        ds.append(raw_record(ds.appended))

    def append_with(fault):
        with intercepted(fault), suppress(tastore.TensorArrayError):
            append()

    def warm_up_and_die(position):
        append(), append(), append_with(Fault("die", position))

    append(), append(), append()
    calls = calls_of(append)
    assert calls.count("write_at") <= 2 or not IS_COMPILED  # The log, and the ragged value.
    for position in range(len(calls) - 1):  # The last may be left out, for an empty value.
        Child(warm_up_and_die, position).result(killed=True)
        append(), append(), append_with(Fault("EIO", position))
        for reader in (ds, records.open(path)):
            counts = range(reader.appended - len(reader), reader.appended)
            assert_records([reader[n % len(reader)] for n in counts], map(raw_record, counts))
    ds.close()
    assert records.open(path).verify() == []


@pytest.mark.parametrize("capacity", [None, 4])
def test_a_fault_in_the_kernels_own_append_tears_no_record(path, capacity):
    isolated(strike_each_call_of_an_append, path, capacity)
