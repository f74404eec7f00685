"""Plain exports, as the tools that they are for read them."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tastore
from tests.exchange.samples import library, sample
from tests.exchange.test_arrow import LAYOUTS, through_parquet
from tests.support import assert_all_same

CASES = {
    "stacked": ("bfloat16", (2, 2), [[[1.5, 2], [-3, 0.25]], None, [[0, 1], [2, 3]]]),
    "ragged": ("float16", (None, 2), [[[1.5, 2]], None, [], [[3, 4], [5, 6]]]),
    "ragged within": ("int16", (2, None), [[[1], [2]], None, [[], []]]),
    "undeclared": ("float8_e4m3fn", None, [[1.5], [2, 3], None]),
    "scalars": ("bfloat16", (), [1.5, None]),
    "empty": ("int8", (0,), [[], None]),
    "text": ("str", (None,), [["né", ""], None]),
}


def with_datasets(file):
    datasets = library("datasets")
    return list(datasets.Dataset.from_parquet(file, cache_dir=f"{file}.cache")["value"])


def with_duckdb(file):
    def as_lists(value):
        return list(map(as_lists, value)) if isinstance(value, list | tuple) else value

    rows = library("duckdb").read_parquet(file).fetchall()
    return [as_lists(value) for (value,) in rows]


def with_polars(file):
    return library("polars").read_parquet(file)["value"].to_list()


@pytest.mark.parametrize("read", [with_datasets, with_duckdb, with_polars])
@pytest.mark.parametrize("case", CASES)
def test_other_tools_read_the_right_numbers(path, case, read):
    dtype, shape, rows = CASES[case]
    ta = tastore.create(path, dtype, len(rows), element_shape=shape)
    for index, row in enumerate(rows):
        if row is not None:
            ta.write(index, np.empty((0, 2)) if (row, shape) == ([], (None, 2)) else row)
    file = str(path.with_suffix(".parquet"))
    pq.write_table(ta.to_arrow(plain=True).read_all(), file)
    assert read(file) == rows


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "mixed ranks"])
@pytest.mark.parametrize("dtype", ["bool", "complex64", "float32", "datetime64[ms]", "bytes"])
def test_every_layout_is_nested_lists_and_comes_back(path, dtype, layout):
    declared, shapes = LAYOUTS[layout]
    ta = tastore.TensorArray(dtype, len(shapes), element_shape=declared, infer_shape=False)
    values = {at: sample(dtype, shape, at) for at, shape in enumerate(shapes) if shape is not None}
    ta.scatter(list(values), list(values.values()))
    table = ta.to_arrow(plain=True).read_all()
    table.validate(full=True)
    assert b"extension" not in table.schema.serialize().to_pybytes()
    back = tastore.from_arrow(through_parquet(table), path)
    # In a plain column of scalars, NaT is a null.
    kept = [at for at, value in values.items() if value.ndim or value.tolist() is not None]
    assert (back.dtype, back.shape, len(back.missing())) == (
        ta.dtype,
        ta.shape,
        len(ta) - len(kept),
    )
    assert_all_same([back[at] for at in kept], [values[at] for at in kept])


def test_known_axes_are_lists_of_fixed_size_unless_they_are_empty(path):
    ta = tastore.create(path, "float16", element_shape=(None, 0, 2))
    assert ta.to_arrow(plain=True).schema.types == [pa.list_(pa.list_(pa.list_(pa.float32(), 2)))]


def test_elements_of_different_ranks_are_refused(path):
    ta = tastore.create(path, "int8", 2).write(0, [1])
    reader = ta.to_arrow(plain=True)
    ta.write(1, [[1]])
    with pytest.raises(tastore.InvalidArgumentError, match="another rank"):
        reader.read_all()
    with pytest.raises(tastore.InvalidArgumentError, match="rank 1 and of rank 2"):
        ta.to_arrow(plain=True)
