"""from_arrow, on columns that other tools made."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

import tastore
from tests.exchange.samples import library
from tests.support import assert_all_same, assert_same


def listed(ta):
    missing = ta.missing().tolist()
    return [None if index in missing else ta[index].tolist() for index in range(len(ta))]


def extension_table(storage, name, parameters):
    metadata = {"ARROW:extension:name": name, "ARROW:extension:metadata": json.dumps(parameters)}
    return pa.table([storage], pa.schema([pa.field("x", storage.type, metadata=metadata)]))


def reread(table):
    """As from a file, where pyarrow gives the types it knows their own classes."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return pa.ipc.open_stream(sink.getvalue())


@pytest.mark.parametrize("kind", [pa.list_, pa.large_list, pa.list_view, pa.large_list_view])
def test_sliced_and_chunked_nested_lists_of_every_kind(path, kind):
    rows = [[[9]], [[1, 2], [3, 4]], None, [], [[], []], [[5], [6], [7]], None, None]
    whole = pa.array(rows, kind(kind(pa.int16())))
    ta = tastore.from_arrow(pa.chunked_array([whole[1:3], whole[3:3], whole[3:]]), path)
    assert (ta.dtype, ta.shape, ta.layout) == (np.int16, (7, None, None), "ragged")
    assert listed(ta) == rows[1:]


def test_list_views_that_overlap_and_run_backwards(path):
    views = pa.ListViewArray.from_arrays([2, 0, 1], [2, 3, 1], pa.array([1, 2, 3, 4]))
    assert listed(tastore.from_arrow(views, path)) == [[3, 4], [1, 2, 3], [2]]


def test_values_under_a_null_row_are_ignored(path):
    values, mask = pa.array([1, None, 3, 4]), pa.array([False, True, False])
    lists = pa.ListArray.from_arrays([0, 1, 3, 4], values, mask=mask)
    assert listed(tastore.from_arrow(lists, path)) == [[1], None, [4]]


def test_fixed_size_lists_are_stacked(path):
    rows = [[[0, 0]], [[1, 2]], None, [[3, 4]]]
    ta = tastore.from_arrow(pa.array(rows, pa.list_(pa.list_(pa.uint8(), 2), 1))[1:], path)
    assert (ta.layout, ta.shape, listed(ta)) == ("stacked", (3, 1, 2), rows[1:])


def test_lists_of_fixed_size_lists_keep_the_known_axis(path):
    ta = tastore.from_arrow(pa.array([[], [[1, 2]]], pa.list_(pa.list_(pa.int8(), 2))), path)
    assert (ta.element_shape, ta[0].shape) == ((None, 2), (0, 2))


@pytest.mark.parametrize(
    ("type_", "rows", "dtype"),
    [
        (pa.bool_(), [True, None, False], "bool"),
        (pa.float64(), [None, 1.5], "float64"),
        (pa.large_string(), ["é\0", None, ""], "T"),
        (pa.string_view(), ["a long text, not inlined", None, "é"], "T"),
        (pa.dictionary(pa.int8(), pa.string()), ["a", None, "a"], "T"),
        (pa.dictionary(pa.int8(), pa.int32()), [5, None, 5], "int32"),
        (pa.binary_view(), [b"\xff\0", None], object),
        (pa.binary(2), [b"a\0", None], object),
        (pa.list_(pa.string_view()), [["a", "b"], None, []], "T"),
    ],
    ids=str,
)
def test_plain_columns(path, type_, rows, dtype):
    ta = tastore.from_arrow(pa.array(rows, type_), path)
    assert (ta.dtype, listed(ta)) == (np.dtype(dtype), rows)


def test_zoned_timestamps_become_utc_and_inner_nulls_nat(path):
    ta = tastore.from_arrow(pa.array([[0, None]], pa.list_(pa.timestamp("us", "Asia/Tokyo"))), path)
    assert_same(ta[0], np.array([0, "NaT"], "datetime64[us]"))


@pytest.mark.parametrize(
    ("row", "problem"),
    [([[1, None]], "null inside"), ([[1], None], "null inside"), ([[1], [2, 3]], "differ")],
)
def test_a_row_that_is_no_tensor_is_named_and_nothing_is_left(path, row, problem):
    column = pa.chunked_array([[[[1]]] * 3, [None, [], [[1], [2]], row, [[1]]]])
    with pytest.raises(tastore.InvalidArgumentError, match=f"row 6 of column 'x'.*{problem}"):
        tastore.from_arrow(pa.table({"x": column}), path)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"data": [1, 2], "shape": [3]}, r"shape \(3,\) but 2 values"),
        ({"data": [1], "shape": [-1, -1]}, r"shape \(-1, -1\)"),
        ({"data": None, "shape": [1]}, "data is null"),
    ],
)
def test_a_tensor_whose_shape_is_wrong_is_named(path, row, problem):
    with pytest.raises(tastore.InvalidArgumentError, match=f"row 2 .*{problem}"):
        tastore.from_arrow(pa.array([None, {"data": [1], "shape": [1]}, row]), path)


def test_fixed_shape_tensor_permutation_gives_the_logical_axes(path):
    physical = np.arange(48, dtype=np.int8).reshape(2, 2, 3, 4)
    type_ = pa.fixed_shape_tensor(pa.int8(), (2, 3, 4), permutation=[2, 0, 1])
    storage = pa.FixedSizeListArray.from_arrays(physical.reshape(-1), 24)
    ta = tastore.from_arrow(pa.ExtensionArray.from_storage(type_, storage), path)
    assert ta.element_shape == (4, 2, 3)
    assert_same(ta[:], physical.transpose(0, 3, 1, 2))


@pytest.mark.parametrize("route", [lambda table: table, reread], ids=["metadata", "type"])
def test_variable_shape_tensor_permutation_gives_the_logical_axes(path, route):
    physical = [np.arange(rows * 6).reshape(rows, 2, 3) for rows in (1, 4)]
    rows = [{"data": value.reshape(-1), "shape": value.shape} for value in physical]
    type_ = pa.struct({"data": pa.list_(pa.int64()), "shape": pa.list_(pa.int32(), 3)})
    parameters = {"permutation": [2, 0, 1], "uniform_shape": [None, 2, 3]}
    table = extension_table(pa.array(rows, type_), "arrow.variable_shape_tensor", parameters)
    ta = tastore.from_arrow(route(table), path)
    assert ta.element_shape == (3, None, 2)
    assert_all_same(ta, [value.transpose(2, 0, 1) for value in physical])


@pytest.mark.parametrize(
    ("shape", "rows", "layout"),
    [([1, 2], [[[1, 2]], None], "stacked"), ([None, 2], [[], [[1, 2], [3, 4]]], "ragged")],
)
def test_hugging_face_arrays_declare_their_shape(path, shape, rows, layout):
    name = "datasets.features.features.Array2DExtensionType"
    ta = tastore.from_arrow(extension_table(pa.array(rows), name, [shape, "int64"]), path)
    assert (ta.layout, ta.element_shape, listed(ta)) == (layout, tuple(shape), rows)
    assert ta[0].shape[1] == 2


def test_a_hugging_face_dataset_in_its_selected_order(tmp_path):
    datasets = library("datasets")
    features = datasets.Features(x=datasets.Array2D((None, 2), "int8"))
    rows = [[[1, 2]], [[3, 4], [5, 6]]]
    dataset = datasets.Dataset.from_dict({"x": rows}, features=features)
    ta = tastore.from_arrow(dataset.select([1, 0]), tmp_path / "a")
    assert (ta.element_shape, listed(ta)) == ((None, 2), rows[::-1])
    assert len(tastore.from_arrow(dataset.select([]), tmp_path / "b")) == 0


def test_the_only_list_column_needs_no_name(path):
    table = pa.table({"id": [7], "text": ["a"], "tokens": [[1, 2]], "spans": [[{"a": 1}]]})
    assert listed(tastore.from_arrow(table, path)) == [[1, 2]]


def test_a_choice_of_columns_is_listed(path):
    table = pa.table({"a": [[1]], "b": [[2]]})
    with pytest.raises(tastore.InvalidArgumentError, match=r"several columns.*'a', 'b'"):
        tastore.from_arrow(table, path)
    with pytest.raises(tastore.InvalidArgumentError, match=r"no column 'c'.*'a', 'b'"):
        tastore.from_arrow(table, path, "c")
    assert listed(tastore.from_arrow(table, path, "b")) == [[2]]


@pytest.mark.parametrize(
    "data", [pa.array([{"a": 1}]), pa.array([1], pa.time32("s")), pa.array([[]]), [1], None, {}]
)
def test_what_is_not_tensors_is_refused(path, data):
    with pytest.raises(TypeError, match="Cannot import"):
        tastore.from_arrow(data, path)


def test_lists_without_a_type_take_the_given_dtype(path):
    ta = tastore.from_arrow(pa.array([[], None]), path, dtype="float32")
    assert (ta.dtype, listed(ta)) == (np.float32, [[], None])


def test_create_options_apply(path):
    options = {"dtype": "float16", "element_shape": (2, 2), "compression": "zstd"}
    ta = tastore.from_arrow(pa.array([[1, 2, 3, 4]]), path, attrs={"a": 1}, **options)
    assert_same(ta[:], np.array([[[1, 2], [3, 4]]], np.float16))
    assert (ta.attrs["a"], ta.append(np.ones((2, 2)))) == (1, 1)


def test_an_unknown_option_is_refused(path):
    with pytest.raises(tastore.InvalidArgumentError, match="unknown options"):
        tastore.from_arrow(pa.array([1]), path, temporary=True)


def test_a_lossy_cast_and_a_wrong_shape_are_refused(path):
    with pytest.raises(tastore.InvalidArgumentError, match="300 does not fit"):
        tastore.from_arrow(pa.array([[300]]), path, dtype="uint8")
    with pytest.raises(tastore.InvalidArgumentError, match=r"index 1 .*\(1,\)"):
        tastore.from_arrow(pa.array([[1, 2], [3]]), path, element_shape=(2,))


def test_a_fixed_size_holds_the_rows_or_refuses_them(tmp_path):
    rows = pa.array([1, None, None])
    assert len(tastore.from_arrow(rows, tmp_path / "a", size=5)) == 5
    fixed = tastore.from_arrow(rows, tmp_path / "b", dynamic_size=False)
    assert (len(fixed), fixed.dynamic_size) == (3, False)
    with pytest.raises(tastore.OutOfRangeError):
        tastore.from_arrow(rows, tmp_path / "c", size=2)


def test_an_array_is_replaced_only_on_request_and_only_by_a_whole_one(path):
    def failing():
        yield pa.record_batch({"x": [2]})
        raise ConnectionError("lost")

    tastore.from_arrow(pa.array([1]), path).close()
    with pytest.raises(FileExistsError):
        tastore.from_arrow(pa.array([2]), path)
    with pytest.raises(OSError, match="lost"):
        tastore.from_arrow(failing(), path, if_exists="replace")
    assert listed(tastore.open(path)) == [1]
    assert listed(tastore.from_arrow(pa.array([3]), path, if_exists="replace")) == [3]


def test_every_holder_of_arrow_data(tmp_path):
    rows = [[1], None, [2, 3]]
    table, file = pa.table({"x.y": rows, "x": [1, 2, 3]}), tmp_path / "t.parquet"
    pq.write_table(table, file, row_group_size=2)
    dataset = pyarrow.dataset.dataset(file)
    holders = [table.to_batches()[0], table.to_reader(), table.to_batches(1), [table], file]
    holders += [str(file), pq.ParquetFile(file), dataset, dataset.scanner()]
    for number, data in enumerate(holders):
        assert listed(tastore.from_arrow(data, tmp_path / str(number))) == rows


def test_polars_frames_and_series(tmp_path):
    polars = library("polars")
    frame = polars.DataFrame({"text": ["a", None], "x": [[1], None]})
    assert listed(tastore.from_arrow(frame, tmp_path / "a")) == [[1], None]
    assert listed(tastore.from_arrow(frame["text"], tmp_path / "b")) == ["a", None]


def test_a_batch_larger_than_a_block_keeps_order_and_row_numbers(path, tmp_path):
    lengths = np.r_[np.arange(20_000) % 3, 2**20, 1, 2**20]
    offsets, values = np.r_[0, lengths.cumsum()], np.arange(lengths.sum())
    assert_same(
        tastore.from_arrow(pa.ListArray.from_arrays(offsets, values), path).concat(), values
    )
    holed = pa.ListArray.from_arrays(offsets, pa.array(values, mask=values == values[-1]))
    with pytest.raises(tastore.InvalidArgumentError, match="row 20002 "):
        tastore.from_arrow(holed, tmp_path / "holed")
