"""info, show, verify, copy and link."""

import json
import os

import numpy as np
import pytest

import tastore
from tests.support import assert_all_same, disk_bytes, file_bytes


@pytest.fixture
def array(path, form):
    with form.create(path) as ta:
        ta.extend([form.value(tag) for tag in range(4)])
    return path


def damage_element(path, index):
    row = tastore.open(path)._handle.current().entries(np.array([index]))[0]
    with next(path.glob("c.*")).open("r+b") as shard:
        os.pwrite(shard.fileno(), b"\xa5\x5a", int(row["offset"]))


def test_info_reports_everything_and_changes_nothing(cli, path):
    options = {"compression": "zstd", "attrs": {"unit": "µV"}}
    with tastore.create(path, "float32", 5, **options) as ta:
        ta.scatter([0, 1, 2, 4], [np.ones(shape) for shape in [(1000, 3), (2, 5), (7,), (9, 9)]])
        ta.clear([4]).grad("loss")
    before = file_bytes(path)
    facts = json.loads(cli("info", path, "--json"))
    assert 0 < facts.pop("stored_bytes") < 1000
    assert facts == {
        "path": str(path),
        "tensor_array_name": "",
        "dtype": "float32",
        "layout": "ragged",
        "size": 5,
        "element_shape": None,
        "dynamic_size": False,
        "clear_after_read": False,
        "identical_element_shapes": False,
        "compression": "zstd",
        "grad_sources": ["loss"],
        "flushed": True,
        "states": {"unwritten": 1, "written": 3, "zero": 0, "cleared": 1, "damaged": 0},
        "shapes": [{"min": [7], "max": [7]}, {"min": [2, 3], "max": [1000, 9]}],
        "nbytes": 4 * 3017,
        "attrs": {"unit": "µV"},
        "disk_bytes": disk_bytes(path),
    }
    text = cli("info", path)
    for words in ["(7,); (2, 3) to (1000, 9)", "3 written", "11.8 KiB", "'loss'", "µV"]:
        assert words in text
    assert file_bytes(path) == before


def test_info_counts_rows_of_a_lost_index_as_damaged(cli, array):
    (array / "index/0.arrow").unlink()
    assert json.loads(cli("info", array, "--json"))["states"]["damaged"] == 4


def test_control_characters_never_reach_the_terminal(cli):
    text = "a\x1b[2J\x9b\u202e\r\nb"
    with tastore.create(text, "str", tensor_array_name=text, attrs={text: text}) as ta:
        ta.write(0, text).grad(text)
    outputs = [cli(command, text) for command in ("info", "verify")]
    outputs += [cli("info", text, "--json"), cli("show", text, 0), cli.fails("show", text, 1)]
    for output in outputs:
        assert output.replace("\n", "").isprintable()
        assert "[2J" in output


def test_show_prints_one_element_without_clearing_it(cli, path):
    with tastore.create(path, "bfloat16", 3, clear_after_read=True) as ta:
        ta.write(2, [[1.5, 2]])
    for index in (2, -1):
        assert cli("show", path, index) == "element 2: bfloat16, shape (1, 2)\n[[1.5 2. ]]\n"
    assert "written" in cli.fails("show", path, 0)
    assert "size is 3" in cli.fails("show", path, 3)


def test_verify_lists_damage_and_copy_rescues_the_rest(cli, array, form):
    assert "intact: 4 elements" in cli("verify", array)
    damage_element(array, 2)
    status, out, _ = cli.run("verify", array)
    assert (status, out.splitlines()[:-1]) == (1, ["element 2 is damaged"])

    assert "tastore copy --skip-damaged" in cli.fails("copy", array, "new", status=1)
    assert "Element 2" in cli.fails("export", array, "new.parquet", status=1)
    assert os.listdir() == [array.name]
    status, _, err = cli.run("copy", array, "new", "--skip-damaged")
    assert status == 0
    assert err.startswith("tastore: warning: 1 damaged")
    assert tastore.open("new").missing().tolist() == [2]


@pytest.mark.parametrize("name", ["attrs.arrow", "log", "zarr.json"])
def test_verify_names_a_damaged_file_that_is_no_element(cli, array, name):
    os.truncate(array / name, 10)
    status, out, _ = cli.run("verify", array)
    assert status == 1
    assert name in out


def test_copy_keeps_or_changes_the_compression(cli, array, form):
    cli("copy", array, "new")
    assert json.loads(cli("info", "new", "--json"))["compression"] == form.compression
    line = cli.fails("copy", array, "new")
    assert "--force" in line
    assert "if_exists" not in line
    for name, compression in [("zstd", "zstd"), ("none", None)]:
        cli("copy", "new", "new", "--force", "--compression", name)
        assert json.loads(cli("info", "new", "--json"))["compression"] == compression
        assert_all_same(tastore.open("new"), tastore.open(array))


def test_link_advises_options_that_it_has(cli):
    for name, values in ("a", [1]), ("b", [2, 3]):
        tastore.create(name, "int8", element_shape=()).unstack(values).close()
    cli("link", "a", "all")
    assert cli.fails("link", "b", "all").endswith("pass --append to add to it or --force.")
    assert "not allowed with" in cli.fails("link", "b", "all", "--append", "--force")
    cli("link", "b", "all", "--append")
    assert tastore.open("all")[:].tolist() == [1, 2, 3]
    cli("link", "b", "all", "--force")
    assert tastore.open("all")[:].tolist() == [2, 3]
    assert tastore.open("a")[:].tolist() == [1]


@pytest.mark.parametrize(
    "arguments",
    [
        (),
        ("nonsense",),
        ("info", "absent"),
        ("info", "."),
        ("verify", "absent"),
        ("show", "absent", "x"),
        ("export", "absent", "out.npy"),
        ("copy", "absent", "new", "--compression", "zip"),
        ("import", "absent.npy", "new"),
    ],
    ids=" ".join,
)
def test_a_mistake_gets_one_line_and_makes_nothing(cli, arguments):
    assert "Errno" not in cli.fails(*arguments)
    assert not os.listdir()
