"""Arrays of each form and records, behind one face, with values that describe themselves."""

from dataclasses import dataclass

import numpy as np

import tastore
from tastore import records
from tastore.records import Field


@dataclass(frozen=True)
class Kind:
    """One kind of store. Each of its items is made from a tag, and shows if it is not whole."""

    name: str
    width: int = 4

    @property
    def is_records(self):
        return self.name == "records"

    def create(self, path, size=None, **options):
        if self.is_records:
            fields = {"tag": "int64", "rows": Field("int64", [None, self.width])}
            return records.create(path, fields, size, **options)
        shape = [None if "ragged" in self.name else 2, self.width]
        compression = "zstd" if "zstd" in self.name else None
        return tastore.create(
            path, "int64", size, element_shape=shape, compression=compression, **options
        )

    def open(self, path, mode="r"):
        return (records if self.is_records else tastore).open(path, mode)

    def rows(self, tag):
        length = 2 if "stacked" in self.name else 1 + tag % 3
        return tag + np.arange(length * self.width).reshape(length, self.width)

    def item(self, tag):
        return {"tag": tag, "rows": self.rows(tag)} if self.is_records else self.rows(tag)

    def items(self, tags):
        rows = [self.rows(tag) for tag in tags]
        return {"tag": list(tags), "rows": rows} if self.is_records else rows

    def tag_of(self, item):
        rows = item["rows"] if isinstance(item, dict) else item
        tag = int(rows[0, 0])
        assert np.array_equal(rows, self.rows(tag)), f"The item tagged {tag} is torn."
        assert not isinstance(item, dict) or item["tag"] == tag, "Its fields disagree."
        return tag

    def tags_of(self, batch):
        if isinstance(batch, dict):
            pairs = zip(batch["tag"], batch["rows"], strict=True)
            batch = [{"tag": tag, "rows": rows} for tag, rows in pairs]
        return [self.tag_of(item) for item in batch]

    def tags_at(self, path):
        """None if there is no store."""
        try:
            with self.open(path) as store:
                assert store.verify() == []
                return self.tags_of(store[:])
        except FileNotFoundError:
            return None

    def filled(self, path, tags, **options):
        with self.create(path, **options) as store:
            store.extend(self.items(tags))
        return self.open(path, "r+")


KINDS = [Kind(name) for name in ("stacked", "ragged", "ragged-zstd", "records")]
