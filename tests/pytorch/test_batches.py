"""Training batches as tensors, from wrapped arrays and records, and from `pad_collate`."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import tastore
from tastore import records
from tastore.records import Field
from tastore.torch import pad_collate, wrap
from tests.pytorch.support import assert_close

LENGTHS = [2, 0, 3, 2, 1]
NAMES = [f"doc-{k}" for k in range(5)]
IDS = [10 * k + torch.arange(length, dtype=torch.int32) for k, length in enumerate(LENGTHS)]
HIDDEN = [torch.stack([ids, -ids], 1).bfloat16() for ids in IDS]


@pytest.fixture
def ragged(path):
    with tastore.create(path, "bfloat16", element_shape=[None, 2]) as array:
        array.extend(HIDDEN)
        yield array


@pytest.fixture
def stored(tmp_path):
    fields = {
        "name": str,
        "label": "int64",
        "ids": Field("int32", [None]),
        "hidden": Field("bfloat16", [None, 2]),
        "words": Field(str, [None]),
    }
    with records.create(tmp_path / "records", fields, key="name") as ds:
        for k, name in enumerate(NAMES):
            words = np.array(["word"] * LENGTHS[k], "T")
            ds.by_key[name] = {"label": k, "ids": IDS[k], "hidden": HIDDEN[k], "words": words}
        yield ds


def assert_same_batch(actual, expected):
    assert list(actual) == list(expected)
    for name, value in expected.items():
        if isinstance(value, torch.Tensor):
            assert_close(actual[name], value)
        else:
            assert type(actual[name]) is type(value)
            assert np.array(actual[name]).tolist() == np.array(value).tolist()


def test_a_wrapped_array_gives_batches_of_tensors(ragged):
    wrapped = wrap(ragged)
    expected = pad_sequence(HIDDEN, True, -1), torch.tensor(LENGTHS)
    assert_close(wrapped.padded(slice(None), fill=-1), expected)
    assert_close(list(wrapped.batches(3)), [HIDDEN[:3], HIDDEN[3:]])
    groups = list(wrapped.batches(4, by_shape=True, with_indices=True))
    assert [indices.tolist() for indices, _ in groups] == [[0, 3], [1], [2], [4]]
    assert_close(groups[0][1], torch.stack([HIDDEN[0], HIDDEN[3]]))
    assert_close(list(wrapped.row_batches(3)), list(torch.cat(HIDDEN).split(3)))
    ((elements, offsets, rows),) = wrapped.row_batches(99, shuffle=True, with_indices=True)
    assert_close(rows[:, 0].long(), 10 * elements + offsets)
    assert wrapped.to_arrow(plain=True).read_all()[0].to_pylist() == [h.tolist() for h in HIDDEN]
    ragged.clear(1)
    assert_close(wrapped.written(), torch.tensor([0, 2, 3, 4]))
    with pytest.raises(tastore.InvalidArgumentError, match="batch_size"):
        wrapped.batches(0)


@pytest.mark.parametrize("indices", [[2, -1, 2, 1], [0], []], ids=str)
def test_the_gradient_of_a_padded_batch_leaves_out_the_padding(ragged, indices):
    values, _ = wrap(ragged, "loss").padded(indices, fill=7)
    values.square().sum().backward()
    counts = np.bincount(np.array(indices, int) % 5, minlength=5).tolist()
    expected = [2 * count * rows for count, rows in zip(counts, HIDDEN, strict=True)]
    assert_close(list(wrap(ragged.grad("loss"))), expected)


@pytest.mark.parametrize("by_shape", [False, True])
def test_batches_send_gradients_to_their_elements(ragged, by_shape):
    options = {"shuffle": True, "seed": 0, "by_shape": by_shape, "with_indices": True}
    for indices, batch in wrap(ragged, "loss").batches(2, **options):
        indices.zero_()
        sum(rows.square().sum() for rows in batch).backward()
    assert_close(list(wrap(ragged.grad("loss"))), [2 * rows for rows in HIDDEN])


def test_rows_that_would_need_a_gradient_are_refused(ragged):
    with pytest.raises(tastore.InvalidArgumentError, match="whole elements only"):
        wrap(ragged, "loss").row_batches(2)
    with torch.no_grad():
        assert_close(next(wrap(ragged, "loss").row_batches(2)), HIDDEN[0])


def test_wrapped_records_are_dicts_of_tensors_and_text(stored):
    ds = wrap(stored)
    expected = {"name": "doc-2", "label": torch.tensor(2), "ids": IDS[2], "hidden": HIDDEN[2]}
    for record in ds[2], ds[-3], ds.by_key["doc-2"], list(ds)[2], ds.__getitems__([0, 2])[1]:
        assert_same_batch(record, {**expected, "words": stored[2]["words"]})
    batch = ds[torch.tensor([3, 0])]
    assert batch["name"] == ["doc-3", "doc-0"]
    assert_close([batch["label"], batch["ids"]], [torch.tensor([3, 0]), [IDS[3], IDS[0]]])
    assert_close(list(ds["hidden"]), HIDDEN)
    assert ds["name"][1].item() == "doc-1"
    assert (len(ds), list(ds.by_key), len(ds.by_key)) == (5, NAMES, 5)
    assert "doc-0" in ds.by_key and ds.by_key.get("other") is None
    pytest.raises(TypeError, ds.__contains__, "name")
    del stored.by_key["doc-1"]
    assert_close(ds.written(), torch.tensor([0, 2, 3, 4]))


def test_a_selection_of_wrapped_records_pickles_and_gives_batches(stored):
    with pickle.loads(pickle.dumps(wrap(stored).select("ids", "hidden"))) as ds:
        assert list(ds.fields) == ["ids", "hidden"]
        assert_close(next(ds.batches(2)), {"ids": IDS[:2], "hidden": HIDDEN[:2]})
        indices, batch = next(ds.batches(2, by_shape="ids", with_indices=True))
        assert_close([indices, batch["ids"]], [torch.tensor([0, 3]), torch.stack([IDS[0], IDS[3]])])
        (rows,) = ds.row_batches(99, shuffle=True, seed=0)
        assert_close(rows["hidden"][:, 0].int(), rows["ids"])
        assert_close(rows["ids"].sort().values, torch.cat(IDS))
        batch, lengths = ds.padded(range(5), {"ids": -100})
        assert_close(batch["ids"], pad_sequence(IDS, True, -100))
        assert_close(lengths, dict.fromkeys(ds.fields, torch.tensor(LENGTHS)))
    pytest.raises(tastore.TensorArrayError, len, ds)


def test_records_that_cannot_be_wrapped_are_refused_with_advice(stored, path):
    with pytest.raises(tastore.InvalidArgumentError, match="records have none"):
        wrap(stored, "loss")
    with records.create(path, {"time": "datetime64[s]", "value": "float32"}) as ds:
        with pytest.raises(tastore.InvalidArgumentError, match=r"'time'.*select them"):
            wrap(ds)
        assert len(wrap(ds.select("value"))) == 0


@pytest.mark.parametrize("as_dataset", [lambda stored: stored, wrap], ids=["plain", "wrapped"])
@pytest.mark.parametrize("workers", [0, 2])
def test_pad_collate_gives_what_padded_gives(as_dataset, workers, stored, ragged):
    groups = [[2, 1, 0], [0, 3], [1]]

    def load(dataset, fill):
        options = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}
        collate = partial(pad_collate, fill=fill)
        return list(
            DataLoader(as_dataset(dataset), batch_sampler=groups, collate_fn=collate, **options)
        )

    assert_close(load(ragged, -1), [wrap(ragged).padded(group, -1) for group in groups])
    fill = {"ids": -100, "words": "[PAD]"}
    for (batch, lengths), group in zip(load(stored, fill), groups, strict=True):
        expected = wrap(stored).padded(group, fill)
        assert_same_batch(batch, expected[0])
        assert_close(lengths, expected[1])


@pytest.mark.parametrize("as_dataset", [lambda stored: stored, wrap], ids=["plain", "wrapped"])
def test_the_default_collation_takes_records_of_fixed_shapes(as_dataset, stored):
    (batch,) = DataLoader(as_dataset(stored.select("name", "label")), 5)
    assert_same_batch(batch, {"name": NAMES, "label": torch.arange(5)})


def test_pad_collate_passes_gradients_on_and_keeps_large_fills_exact(ragged):
    values, _ = next(iter(DataLoader(wrap(ragged, "loss"), 5, collate_fn=pad_collate)))
    values.square().sum().backward()
    assert_close(list(wrap(ragged.grad("loss"))), [2 * rows for rows in HIDDEN])
    values, _ = pad_collate([np.arange(1), np.arange(2)], 2**63 - 1)
    assert values.tolist() == [[0, 2**63 - 1], [0, 1]]


@pytest.mark.filterwarnings("error")
def test_pad_collate_takes_arrays_of_any_layout():
    batch = [np.arange(2)[::-1], np.arange(1, dtype=">i8"), np.broadcast_to(3, [2])]
    assert pad_collate(batch, np.broadcast_to(7, []))[0].tolist() == [[1, 0], [0, 7], [3, 3]]


@pytest.mark.parametrize(
    ("batch", "fill", "message"),
    [
        ([], 0, "no samples"),
        ([np.ones(()), np.ones(())], 0, "need a first dimension"),
        ([np.ones((1, 2)), np.ones((2, 3))], 0, r"shapes \(1, 2\) and \(2, 3\)"),
        ([np.ones(1), np.ones(2, "int8")], 0, "mixes the dtypes"),
        ([np.ones(1, "uint8"), np.ones(2, "uint8")], -1, "the padding of"),
        ([np.ones(1), np.ones(2)], [0, 1], "one value"),
        ([(np.ones(1), 0)], 0, "got a tuple"),
        ([{"a": np.ones(1)}, {"b": np.ones(1)}], 0, "not all samples have the fields"),
        ([{"a": np.ones(1)}], {"b": 1}, r"fill names \['b'\]"),
    ],
)
def test_pad_collate_refuses_what_cannot_be_padded(batch, fill, message):
    with pytest.raises(tastore.InvalidArgumentError, match=message):
        pad_collate(batch, fill)
