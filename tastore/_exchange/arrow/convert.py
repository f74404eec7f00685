"""Arrays to and from Arrow."""

import os
from typing import Any

import pyarrow as pa

from tastore._array.tensor_array import TensorArray
from tastore._exchange.arrow.export import record_batches, tensor_field
from tastore._exchange.importing import import_array
from tastore._model.locations import PathLike


def to_arrow(ta: TensorArray) -> pa.RecordBatchReader:
    size = len(ta)
    schema = pa.schema([tensor_field(ta)])
    return pa.RecordBatchReader.from_batches(schema, record_batches(ta, schema, size))


def from_arrow(
    data: Any,
    path: PathLike,
    column: str | None = None,
    *,
    progress: bool = False,
    **create_options: Any,
) -> TensorArray:
    """Stream an Arrow column into a new array, one element for each row, and return that.

    The column holds tensors, lists (nested or of fixed size) or scalars. A null row becomes an
    unwritten element. The array appears at `path` only once it is complete.

    Parameters
    ----------
    data
        A table, a column, an iterable of record batches, anything with ``__arrow_c_stream__``,
        or the path of a Parquet or Arrow IPC file.
    column
        Needed unless there is one column, or only one that holds tensors or lists.
    create_options
        As for `tastore.create`. The dtype and the element shape default to the column's.

    Raises
    ------
    InvalidArgumentError
        If a row has a null inside it, or nested lists of different lengths.
    """
    from tastore._exchange.arrow import sources  # Parquet is slow to import.

    if isinstance(data, str | os.PathLike):
        table = sources.table_of_file(os.path.expanduser(data))
    else:
        table = sources.table_of(data)
    incoming = sources.incoming_tables([table], column, create_options.get("dtype"))
    return import_array(incoming, path, progress=progress, **create_options)
