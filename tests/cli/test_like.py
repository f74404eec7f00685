"""``import --like`` makes stores that can be linked."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tastore
from tastore import records
from tastore.records import Field
from tests.exchange.samples import library
from tests.support import assert_all_same

KINDS = pytest.mark.parametrize("flags", [[], ["--records"]])


def save(folder, *lengths, dtype="f4"):
    """Save arrays of shape (length, 2), and return them as float32."""
    Path(folder).mkdir()
    for number, length in enumerate(lengths):
        np.save(f"{folder}/{folder}{number}.npy", np.full((length, 2), number + length, dtype))
    return [np.full((length, 2), number + length, "f4") for number, length in enumerate(lengths)]


def linked(flags):
    return records.open("all")[:]["value"] if flags else tastore.open("all")[:]


@KINDS
@pytest.mark.parametrize("source", ["second", "b"])
def test_the_advice_of_link_can_be_followed(cli, flags, source):
    values = save("first", 1, 2) + save("second", 3, 3, dtype="f2")
    cli("import", "first", "a", *flags)
    cli("import", "second", "b", *flags)
    assert cli.fails("link", "a", "b", "all").endswith("tastore import PART NEW --like OTHER.")
    cli("import", source, "b", "--like", "a", "--force")
    cli("link", "a", "b", "all")
    assert_all_same(linked(flags), values)
    values += save("third", 4)
    cli("import", "third", "c", "--like", "all", *flags)
    cli("link", "c", "all", "--append")
    assert_all_same(linked(flags), values)


@KINDS
def test_stores_of_two_fixed_shapes_are_imported_like_both(cli, flags):
    values = save("first", 1) + save("second", 3)
    cli("import", "first", "a", *flags)
    assert "a --like for each" in cli.fails("import", "second", "b", "--like", "a")
    cli("import", "second", "b", *flags)
    for part in "ab":
        cli("import", part, part, "--like", "a", "--like", "b", "--force")
    cli("link", "a", "b", "all")
    assert_all_same(linked(flags), values)


def test_an_array_that_learned_its_shape_can_be_imported_like(cli):
    values = save("second", 3)
    tastore.create("a", "f4", identical_element_shapes=True).extend(values)
    cli("import", "second", "b", "--like", "a")
    cli("link", "a", "b", "all")
    assert_all_same(linked([]), 2 * values)


def test_like_decides_which_metadata_are_fields(cli):
    Path("in").mkdir()
    for name in "bc":
        tensors = {"x": np.ones(2), "y": np.ones(1)}
        metadata = {"caption": "same", "seed": name}
        library("safetensors.numpy").save_file(tensors, f"in/{name}.safetensors", metadata)
    like = records.create("a", {"caption": str, "x": Field("f4", [None])})
    assert cli("import", "in", "b", "--like", "a").endswith("tensor 'y'; metadata 'seed'.\n")
    new = records.open("b")
    assert (list(new.fields.items()), new.key) == (list(like.fields.items()), None)
    assert (new[:]["caption"], new.attrs) == (["same", "same"], {})


def test_a_table_gets_the_order_the_key_and_the_shapes(cli):
    like = records.create("a", {"x": Field("i2", [2]), "id": str}, key="id")
    pq.write_table(pa.table({"id": ["k"], "x": [[1, 2]]}), "in.parquet")
    cli("import", "in.parquet", "b", "--like", "a")
    new = records.open("b")
    assert list(new.fields.items()) == list(like.fields.items())
    assert new.by_key["k"]["x"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--like ta --records", "ta is an array"),
        ("--like ta --dtype f2", "Leave out --dtype"),
        ("--like ds --key x", "and --key"),
        ("--like ds --column y", "'y' of"),
        ("--like ds", "--like has 'z'"),
        ("--like ds --like ta", "Leave out one --like"),
        ("--like absent", "absent"),
    ],
)
def test_what_contradicts_like_is_refused(cli, flags, words):
    np.savez("in.npz", x=[1], y=[2])
    tastore.create("ta", "int8")
    records.create("ds", {"x": "int8", "z": "int8"})
    assert words in cli.fails("import", "in.npz", "new", *flags.split())
    assert not Path("new").exists()
