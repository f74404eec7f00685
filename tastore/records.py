"""A numbered list of records with named fields, each written in one commit and read from one."""

from tastore._array.records.records import Records
from tastore._array.records.stored import create, open
from tastore._exchange.arrow.records import from_arrow
from tastore._model.fields import Field

__all__ = ["Field", "Records", "create", "from_arrow", "open"]
