"""The notebook summary."""

from xml.etree import ElementTree

import numpy as np

import tastore


def cells(ta):
    table = ElementTree.fromstring(ta._repr_html_())
    assert {node.tag for node in table.iter()} == {"table", "caption", "tr", "th", "td", "code"}
    return {row[0].text: row[1][0].text for row in table.iter("tr")}


def test_summary_counts_states_and_shapes(path):
    ta = tastore.create(path, "float32", 5, element_shape=(None, 3))
    ta.scatter([0, 1, 2], [np.ones((rows, 3)) for rows in (4, 1, 2)]).clear([2])
    shown = cells(ta)
    assert (shown["dtype"], shown["layout"], shown["size"]) == ("float32", "ragged", "5")
    assert shown["elements"] == "2 unwritten, 2 written, 1 cleared"
    assert (shown["shapes"], shown["values"]) == ("(1, 3) to (4, 3)", "60 B")


def test_user_text_stays_text(tmp_path):
    text = "<img src=x onerror=alert(1)>&amp;"
    ta = tastore.create(tmp_path / text, "int8", tensor_array_name=text, attrs={text: "\ud800"})
    ta.grad(text)
    shown = cells(ta)
    assert all(text in shown[label] for label in ("path", "name", "attrs", "gradients"))


def test_large_attrs_are_cut_short(path):
    assert len(tastore.create(path, "int8", attrs={"a": "x" * 10**6})._repr_html_()) < 3000


def test_a_large_index_is_left_unread(path):
    ta = tastore.create(path, "int8", 2**31 - 1, element_shape=()).write(5, 1)
    assert cells(ta)["elements"] == "2,147,483,646 unwritten, 1 written"
    ta.scatter(np.arange(20) * 10**6, np.ones(20))
    shown = cells(ta)
    assert shown["size"] == "2,147,483,647"
    assert "elements" not in shown


def test_closed_and_deleted_arrays_still_show(path):
    ta = tastore.create(path, "int8")
    other = tastore.open(path)
    ta.close()
    tastore.delete(path)
    assert "closed&gt;" in ta._repr_html_()
    assert "unreadable&gt;" in other._repr_html_()
