"""Several processes on the same records."""

import pytest

import tastore
from tastore import records
from tests.faults.processes import isolated, together
from tests.records.samples import FIELDS, assert_record, assert_records, record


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


def act(rank, path):
    ds, counts = records.open(path, "r+"), []
    for tag in range(rank, 600, 2):
        counts.append(ds.append(record(tag)))
        if tag % 100 == rank:
            ds.flush()
        seen = ds[-4:]
        assert_records(seen, [record(int(label)) for label in seen["label"]])
    return counts


@pytest.mark.parametrize("capacity", [None, 7])
def test_two_actors_never_pair_the_fields_of_different_steps(path, capacity):
    ds = records.create(path, FIELDS, capacity=capacity)
    tags = {
        count: 2 * step + rank
        for rank, counts in enumerate(isolated(together, 2, act, path))
        for step, count in enumerate(counts)
    }
    assert sorted(tags) == list(range(600)) and ds.appended == 600
    for count in range(600 - len(ds), 600):
        assert_record(ds[count % len(ds)], record(tags[count]))
