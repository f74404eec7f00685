"""tastore.copy between local folders, and rescuing damaged arrays with it."""

import gc
import shutil
import warnings

import numpy as np
import pytest
import zarr

import tastore
from tests.support import assert_all_same, assert_same, disk_bytes, file_bytes


@pytest.fixture
def target(tmp_path):
    return tmp_path / "copy.tastore"


def states(ta):
    return ta.index()["state"].to_pylist()


def tags(ta):
    """Each element's first number, or None if it has no value."""
    return [ta[i].flat[0] if state == "written" else None for i, state in enumerate(states(ta))]


def flip(file, position, mask=0x10):
    data = bytearray(file.read_bytes())
    data[position] ^= mask
    file.write_bytes(data)


def rescue(source, target, match=None):
    with pytest.warns(RuntimeWarning, match=match):
        return tastore.copy(source, target, skip_damaged=True, if_exists="replace")


def test_a_copy_keeps_a_temporary_array_and_clears_neither(target):
    temporary = tastore.TensorArray("int32", 2).unstack([[1, 2], [3, 4]])
    kept = tastore.copy(temporary, target)
    assert temporary.stack().tolist() == [[1, 2], [3, 4]]
    temporary.close()
    gc.collect()
    assert kept.read(0).tolist() == kept.read(0).tolist() == [1, 2]
    assert zarr.open_array(target)[:].tolist() == [[1, 2], [3, 4]]


def test_a_copy_has_the_states_shapes_options_and_attrs_of_its_source(path, target, form):
    source = form.create(path, 5, tensor_array_name="steps", attrs={"a": 1})
    source.scatter([0, 1, 3], [form.value(tag) for tag in (0, 1, 3)]).clear(1)
    source.attrs["b"] = [2]
    copy = tastore.copy(path, target)
    assert states(copy) == ["written", "cleared", "unwritten", "written", "unwritten"]
    assert copy.index() == source.index()
    assert_all_same(copy[[0, 3]], [form.value(0), form.value(3)])
    assert dict(copy.attrs) == {"a": 1, "b": [2]}
    assert (copy.layout, copy.dynamic_size) == (source.layout, False)
    assert copy.tensor_array_name == "steps"
    assert copy.verify() == []
    copy.write(2, form.value(2))
    assert source.missing().tolist() == [2, 4]


def test_gradients_stay_behind_but_can_be_copied_by_themselves(path, target, tmp_path, form):
    source = form.create(path).unstack([form.value(0), form.value(1)])
    gradient = source.grad("loss").write(1, form.value(5))
    copy = tastore.copy(source, target)
    assert (copy.grad_sources(), copy.dynamic_size) == ([], True)
    kept = tastore.copy(gradient, tmp_path / "gradient")
    assert_all_same([kept.read(0), kept.read(1)], [0 * form.value(0), form.value(5)])


@pytest.mark.parametrize("compression", ["zstd", "blosc"])
def test_recompressing_saves_space_and_can_be_undone(path, target, tmp_path, compression):
    values = np.tile(np.arange(64, dtype=np.float32), (50, 256))
    tastore.create(path, "float32", element_shape=values.shape[1:]).unstack(values).close()
    assert_same(tastore.copy(path, target, compression=compression)[:], values)
    assert disk_bytes(target) < disk_bytes(path) / 4
    plain = tastore.copy(target, tmp_path / "plain", compression=None)
    assert_same(plain[:], values)
    assert disk_bytes(plain.path) >= values.nbytes


def test_copying_in_place_compacts_and_retires_old_handles(path):
    source = tastore.create(path, "int64", 20)
    for turn in range(40):
        for index in range(20):
            source.replace(index, np.full(100, turn))
    source.flush()
    before = (path / "c.0").stat().st_size
    compact = tastore.copy(path, path, if_exists="replace")
    assert (path / "c.0").stat().st_size < before / 5
    assert_same(compact.stack(), np.full((20, 100), 39))
    assert [item.name for item in path.parent.iterdir()] == [path.name]
    with pytest.raises(FileNotFoundError, match="replaced"):
        source.read(0)


@pytest.mark.parametrize("options", [{"element_shape": (3,)}, {"identical_element_shapes": True}])
def test_restacking_goes_both_ways(path, target, tmp_path, options):
    values = np.arange(15_000, dtype=np.int16).reshape(5000, 3)  # More than one ragged shard.
    stacked = tastore.copy(tastore.create(path, "int16").unstack(values), target, **options)
    assert stacked.layout == "stacked"
    assert_same(zarr.open_array(target)[:], values)
    ragged = tastore.copy(stacked, tmp_path / "ragged", element_shape=(None,))
    ragged.append([7])
    assert_same(ragged.concat(), np.append(values, np.int16(7)))


def test_casting_rounds_floats(path, target):
    source = tastore.create(path, "float64").unstack([[0.1, 2.0], [3.0]])
    assert_same(tastore.copy(source, target, dtype="float16").concat(), np.float16([0.1, 2, 3]))


@pytest.mark.parametrize("dtype", ["str", "bytes", "bfloat16", "datetime64[s]", "bool"])
def test_other_dtypes_are_copied_as_they_are(path, target, dtype):
    values = {"str": ["é\0", ""], "bytes": [b"\xff\0", b""], "datetime64[s]": ["2020", "NaT"]}
    source = tastore.create(path, dtype).unstack([values.get(dtype, [1, 0])])
    assert_same(tastore.copy(source, target, compression="zstd")[0], source[0])


def test_an_empty_or_sparse_array_is_copied_without_filling_it(path, target, tmp_path):
    empty = tastore.copy(tastore.TensorArray("uint8", 0), tmp_path / "empty")
    assert (len(empty), empty.element_shape) == (0, None)
    source = tastore.create(path, "uint8", 10**8, element_shape=()).write(10**8 - 1, 7)
    assert tastore.copy(source, target, size=10**9)[10**8 - 1] == 7
    assert len(tastore.open(target)) == 10**9
    assert disk_bytes(target) < 2**20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "uint8"}, "300 does not fit"),
        ({"identical_element_shapes": True}, r"index 5000 .* got shape \(2,\)"),
        ({"size": 3}, "size=3 is less than its 5001 elements"),
        ({"compresion": "zstd"}, "unknown options .'compresion'."),
        ({"compression": "gzip"}, "compression must be one of"),
        ({"if_exists": "open"}, "if_exists must be one of"),
    ],
)
def test_a_refused_copy_leaves_no_target_and_replaces_nothing(path, target, options, message):
    with tastore.create(path, "int32") as source:
        source.extend(np.ones((5000, 1)))
        source.append([1, 300])
    before = file_bytes(path.parent)
    for destination in (target, path):
        with pytest.raises(tastore.InvalidArgumentError, match=message):
            tastore.copy(path, destination, **{"if_exists": "replace"} | options)
    assert file_bytes(path.parent) == before
    assert [item.name for item in path.parent.iterdir()] == [path.name]


def test_an_occupied_path_is_replaced_only_on_request_and_only_if_an_array(path, target):
    source = tastore.create(path, "int8").unstack([1])
    with pytest.raises(FileExistsError, match="already an array"):
        tastore.copy(source, path)
    target.mkdir()
    (target / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="not a tastore array"):
        tastore.copy(source, target, if_exists="replace")
    assert file_bytes(target) == {"notes.txt": b"mine"}


@pytest.mark.parametrize("skip_damaged", [False, True])
def test_a_source_that_is_no_array_is_refused(path, target, skip_damaged):
    with pytest.raises(FileNotFoundError, match="no array"):
        tastore.copy(path, target, skip_damaged=skip_damaged)
    zarr.create_array(path, shape=(2,), dtype="int8")
    with pytest.raises(FileNotFoundError, match="not a tastore array"):
        tastore.copy(path, target, skip_damaged=skip_damaged)
    assert not target.exists()


def test_a_file_url_is_a_local_path(tmp_path):
    folder = tmp_path / "a b#c"
    tastore.create(folder.as_uri(), "int8").unstack([4]).close()
    assert tastore.copy(folder.as_uri(), (tmp_path / "d").as_uri()).append(5) == 1
    assert tastore.open(folder.as_uri()).path == folder
    with pytest.raises(ValueError, match="file:///absolute"):
        tastore.open("file://relative/path")


def test_progress_counts_the_elements(path, target, capsys):
    tastore.copy(tastore.create(path, "int8", 9).write(3, 1), target, progress=True)
    assert "9/9" in capsys.readouterr().err


# Damage


def test_a_damaged_value_stops_a_copy_unless_it_is_skipped(path, target):
    values = np.arange(1000, 1004)
    tastore.create(path, "int64", element_shape=()).unstack(values).close()
    flip(path / "c.0", (path / "c.0").read_bytes().index(values[2].tobytes()))
    with pytest.raises(tastore.CorruptionError, match="Element 2"):
        tastore.copy(path, target)
    assert not target.exists()
    assert tags(rescue(path, target, "^1 damaged elements")) == [1000, 1001, None, 1003]


@pytest.mark.parametrize("lost", [["c.0"], ["index/0.arrow"], ["index/0.arrow", "log"]])
def test_a_lost_shard_costs_only_its_own_elements(path, target, lost):
    tastore.create(path, "int32").unstack(np.arange(4100)).close()
    for name in lost:
        (path / name).unlink()
    copy = rescue(path, target, "4096 damaged elements")
    assert copy.missing().tolist() == list(range(4096))
    assert copy.gather(range(4096, 4100)).tolist() == [4096, 4097, 4098, 4099]


HARMS = {
    "lost": lambda file: file.unlink(),
    "emptied": lambda file: file.write_bytes(b""),
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "flipped": lambda file: flip(file, 70),
}


@pytest.mark.parametrize("harm", HARMS.values(), ids=HARMS)
@pytest.mark.parametrize("names", [["log"], ["attrs.arrow"], ["log", "attrs.arrow"]], ids="+".join)
def test_a_flushed_array_that_no_longer_opens_is_rescued_whole(path, target, form, names, harm):
    with form.create(path, 4, attrs={"run": 7}) as source:
        source.unstack([form.value(tag) for tag in range(3)]).clear(1)
    for name in names:
        harm(path / name)
    before = file_bytes(path)
    with pytest.raises((tastore.CorruptionError, FileNotFoundError)):
        tastore.copy(path, target)
    copy = rescue(path, target, f"'{names[0]}' of .* is damaged or lost")
    assert states(copy) == ["written", "cleared", "written", "unwritten"]
    assert_all_same(copy[[0, 2]], [form.value(0), form.value(2)])
    assert dict(copy.attrs) == {"run": 7}
    assert file_bytes(path) == before


def test_losing_attrs_arrow_loses_no_unflushed_element_even_in_place(path, form):
    source = form.create(path).unstack([form.value(1)])
    source.flush()
    source.replace(0, form.value(2)).append(form.value(3))
    (path / "attrs.arrow").unlink()
    assert tags(rescue(source, path, "attrs are those of the last flush")) == [2, 3]


def test_a_shape_that_only_the_log_knew_is_rescued(path, target):
    source = tastore.create(path, "int8", identical_element_shapes=True).unstack([[1, 2]])
    source.append([3, 4])
    flip(path / "log", -1)
    assert rescue(path, target)[:].tolist() == [[1, 2]]


def with_unflushed_changes(path, form):
    """Return where each of four ops ends in the log, and where the first begins."""
    source = form.create(path).unstack([form.value(tag) for tag in range(8)])
    source.flush()
    ends = [(path / "log").stat().st_size]
    for op in (
        lambda: source.replace(0, form.value(10)),
        lambda: source.replace(1, form.value(11)),
        lambda: source.clear([2, 3]),
        lambda: source.replace(4, form.value(14)),
    ):
        op()
        ends.append((path / "log").stat().st_size)
    return ends


def test_a_broken_record_keeps_earlier_ops_and_leaves_out_what_later_ones_changed(
    path, target, form
):
    ends = with_unflushed_changes(path, form)
    flip(path / "log", ends[1])  # The length of the second op, which leads to the third.
    copy = rescue(path, target, "since the last flush may be lost.* 4 damaged elements")
    assert tags(copy) == [10, None, None, None, None, 5, 6, 7]


def test_a_log_that_is_cut_short_gives_the_state_before_the_cut(path, target, form):
    ends = with_unflushed_changes(path, form)
    (path / "log").write_bytes((path / "log").read_bytes()[: ends[2]])
    assert tags(rescue(path, target)) == [10, 11, 2, 3, 4, 5, 6, 7]


def test_no_flipped_byte_of_the_log_brings_back_an_earlier_value(path, target, form, long):
    ends = with_unflushed_changes(path, form)
    log, latest = (path / "log").read_bytes(), [10, 11, None, None, 14]
    index_and_state = [(ends[1] + 32, 1), (ends[0] + 40, 1)]  # Each then looks like another row.
    others = [(position, 0x41) for position in range(0, len(log), 3 if long else 83)]
    for position, mask in index_and_state + others:
        (path / "log").write_bytes(log)
        flip(path / "log", position, mask)
        with warnings.catch_warnings(action="ignore"):
            found = tags(tastore.copy(path, target, skip_damaged=True, if_exists="replace"))
        assert found[5:] == [5, 6, 7], position
        assert all(found[i] in (tag, None) for i, tag in enumerate(latest)), position


def test_a_zarr_json_that_contradicts_itself_is_not_trusted(path, target):
    tastore.create(path, "int32", element_shape=()).unstack([1]).close()
    (path / "attrs.arrow").unlink()
    text = (path / "zarr.json").read_text()
    (path / "zarr.json").write_text(text.replace('"dtype": "int32"', '"dtype": "float32"'))
    with pytest.raises(tastore.CorruptionError, match=r"'attrs\.arrow' is missing"):
        tastore.copy(path, target, skip_damaged=True)
    assert not target.exists()


def test_the_zarr_json_of_another_array_rescues_no_value(path, target, tmp_path):
    tastore.create(path, "int32", element_shape=()).unstack([1]).close()
    tastore.create(tmp_path / "other", "float32", element_shape=()).unstack([2]).close()
    (path / "attrs.arrow").unlink()
    shutil.copy(tmp_path / "other" / "zarr.json", path)
    assert tags(rescue(path, target)) == [None]
