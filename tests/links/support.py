"""Parts to link."""

import tastore
from tastore import records
from tastore.records import Field
from tests.support import FORMS

STACKED = FORMS["stacked"]
FIELDS = {"name": str, "label": "int64", "ids": Field("int32", [None])}


def array_part(path, tags, form=STACKED, **options):
    with form.create(path, **options) as ta:
        ta.extend([form.value(tag) for tag in tags])
    return path


def record(tag):
    return {"name": f"doc-{tag}", "label": tag, "ids": list(range(tag % 3 + 1))}


def records_part(path, tags, **options):
    with records.create(path, FIELDS, **{"key": "name"} | options) as ds:
        ds.extend(map(record, tags))
    return path


def two_parts(folder, form=STACKED):
    """Return the parts, and their link, whose elements have the tags 0 to 6."""
    parts = [array_part(folder / "a", range(3), form), array_part(folder / "b", range(3, 7), form)]
    return parts, tastore.link(parts, folder / "link")


def tags_of(ta):
    return [int(value[0, 0]) for value in ta]
