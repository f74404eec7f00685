"""The metadata that an import meets in its source's files, and which of it was not kept."""

import re
from collections.abc import Collection, Mapping
from typing import Any

NOT_KEPT = object()  # In the place of a value that differs between files, or is never read.
_SURROGATE = re.compile("[\ud800-\udfff]")  # How h5py shows bytes that are not UTF-8.


class Metadata:
    """A tally of the entries of a source's files, and of the columns that are read from them."""

    def __init__(self) -> None:
        self._values: dict[tuple[str, str], Any] = {}  # By column, which is "" for a file, and key.
        self._texts: list[str] | None = None

    @property
    def texts(self) -> list[str]:
        """The keys under which every file so far has a text."""
        return self._texts or []

    def add_file(self, entries: Mapping[str, Any]) -> None:
        self.add_column("", entries)
        candidates = entries if self._texts is None else self._texts
        self._texts = [key for key in candidates if _is_text(entries.get(key))]

    def add_column(self, column: str, entries: Mapping[str, Any]) -> None:
        for key, value in entries.items():
            if self._values.setdefault((column, key), value) != value:
                self._values[column, key] = NOT_KEPT

    def differs(self, key: str) -> bool:
        """Tell whether the files' own entries under `key` differ."""
        return self._values["", key] is NOT_KEPT

    def lost(self, attrs: Mapping[str, Any], fields: Collection[str]) -> list[str]:
        """Name the entries that are not in `attrs`, but for those that have become `fields`."""
        lost = []
        for (column, key), value in self._values.items():
            name = f"{column}.{key}" if column else key
            is_attr = any(own in attrs and attrs[own] == value for own in (key, name))
            if not is_attr and (column or key not in fields):
                lost.append(name)
        return list(dict.fromkeys(lost))


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and not _SURROGATE.search(value)
