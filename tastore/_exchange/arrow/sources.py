"""Where Arrow columns come from: objects in memory, streams, and Parquet and IPC files."""

import itertools
import mmap
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from tastore._array.tensor_array import TensorArray
from tastore._exchange.arrow.column import Column, bounded_slices, is_importable, is_nested
from tastore._exchange.arrow.values import COLUMN, VARIABLE_SHAPE_TENSOR
from tastore._exchange.importing import Incoming, Piece, choose, reading
from tastore._model.errors import DTypeError, InvalidArgumentError
from tastore._model.indices import BLOCK_BYTES, BLOCK_ELEMENTS
from tastore._model.shapes import PartialShape

PARQUET_MAGIC, IPC_FILE_MAGIC, IPC_STREAM_MAGIC = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
_PARQUET_BUFFER_BYTES = 2**20
_PARQUET_OVERHEAD = 2  # Decoding keeps two levels beside each value.
_HUGGING_FACE_ROWS = 256
_IN_MEMORY = "the Arrow data"


class Table(NamedTuple):
    where: str
    kind: str
    schema: pa.Schema
    row_count: int | None
    chunks: Callable[[str], Iterator[pa.Array]]  # Streams the column of that name.


def incoming_tables(tables: Sequence[Table], column: Any, dtype: Any) -> Incoming:
    """Read one column of these tables, one table after the other."""
    first = tables[0]
    field = _choose_field(first, column)
    for table in tables[1:]:
        if (other := _choose_field(table, field.name)).type != field.type:
            raise DTypeError(
                f"Cannot import {table.where} with {first.where}: its column {field.name!r} is "
                f"{other.type}, not {field.type}. Import them separately."
            )

    def decoder(table: Table) -> Column:
        with reading(table.where, table.kind):
            return Column(field, table.where, dtype)

    def pieces(shape: PartialShape) -> Iterator[Piece]:
        for table in tables:
            start, rows = 0, decoder(table)
            for chunk in table.chunks(field.name):
                for part in bounded_slices(chunk):
                    yield rows.piece(part, start, shape)
                    start += len(part)

    counts = [table.row_count for table in tables]
    total = None if None in counts else sum(filter(None, counts))
    return Incoming(decoder(first).options, total, pieces)


def _choose_field(table: Table, column: Any) -> pa.Field:
    """Without a name, the only column of tensors or lists wins over ids and labels beside it."""
    fields = [field for field in table.schema if is_importable(field.type)] or table.schema
    likely = [field for field in fields if is_nested(field.type)] or fields
    name = choose(table.where, "column", column, table.schema.names, [f.name for f in likely])
    if table.schema.names.count(name) > 1:
        raise InvalidArgumentError(
            f"Cannot import {table.where}: several columns are named {name!r}. Rename them."
        )
    return table.schema.field(name)


def table_of(data: Any) -> Table:
    """Understand whatever holds or streams Arrow data."""
    data = _without_polars_tensor_types(data)
    if isinstance(data, TensorArray):
        return _table_of_batches(data.to_arrow(), len(data))
    if isinstance(data, pa.RecordBatchReader):
        return _table_of_batches(data, None)
    if isinstance(data, pa.Array | pa.ChunkedArray):
        data = pa.table({COLUMN: data})
    if isinstance(data, pa.RecordBatch):
        data = pa.Table.from_batches([data])
    if isinstance(data, pa.Table):
        return _table_of_batches(data.to_reader(), data.num_rows)
    if isinstance(data, pq.ParquetFile):
        return _table_of_parquet(_IN_MEMORY, lambda: data)
    if hasattr(data, "__arrow_c_stream__"):
        try:
            return table_of(pa.RecordBatchReader.from_stream(data))
        except pa.ArrowInvalid:  # It is one column, such as a Series, and not a table.
            with reading(_IN_MEMORY, "a stream"):
                return table_of(pa.chunked_array(data))
    if hasattr(data, "__arrow_c_array__"):
        array = pa.array(data)
        is_batch = pa.types.is_struct(array.type) and not is_nested(array.type)
        return table_of(pa.RecordBatch.from_struct_array(array) if is_batch else array)
    if hasattr(data, "with_format") and hasattr(data, "iter"):
        # A Hugging Face dataset. Its own table knows nothing of a shuffle or a selection.
        data = data.with_format("arrow")
        return table_of(data.iter(_HUGGING_FACE_ROWS) if data else data[:0])
    if hasattr(data, "to_batches"):  # A dataset or a scanner.
        schema = getattr(data, "projected_schema", None) or data.schema
        return table_of(pa.RecordBatchReader.from_batches(schema, data.to_batches()))
    parts = iter(data if isinstance(data, Iterable) else ())
    first = next(parts, None)
    if not isinstance(first, pa.Table | pa.RecordBatch):
        raise DTypeError(
            f"Cannot import a {type(data).__name__} as Arrow data. Pass a table, a column, at "
            "least one record batch, an object with __arrow_c_stream__, or the path of a Parquet "
            "or Arrow file."
        )
    whole = itertools.chain([first], parts)
    batches = (batch for part in whole for batch in pa.table(part).to_batches())
    return table_of(pa.RecordBatchReader.from_batches(first.schema, batches))


def _without_polars_tensor_types(data: Any) -> Any:
    """Polars widens the lists in variable_shape_tensor, and pyarrow then refuses the type."""
    polars = sys.modules.get("polars")
    if polars is None or not isinstance(data, polars.DataFrame | polars.Series):
        return data
    frame = polars.DataFrame(data)
    return frame.with_columns(
        frame[name].ext.storage()
        for name, type_ in frame.schema.items()
        if hasattr(type_, "ext_name")
        and type_.ext_name() == VARIABLE_SHAPE_TENSOR
        and "permutation" not in (type_.ext_metadata() or "")
    )


def _table_of_batches(reader: pa.RecordBatchReader, count: int | None) -> Table:
    def chunks(name: str) -> Iterator[pa.Array]:
        return (batch.column(name) for batch in reader)

    return Table(_IN_MEMORY, "a table", reader.schema, count, chunks)


def table_of_file(file: str) -> Table:
    """Open a Parquet file, an IPC file or an IPC stream, whatever it is named."""
    with reading(file, "Parquet or Arrow"), open(file, "rb") as stream:
        magic = stream.read(len(IPC_FILE_MAGIC))
    if magic.startswith((IPC_FILE_MAGIC, IPC_STREAM_MAGIC)):
        return _table_of_ipc(file, is_stream=magic != IPC_FILE_MAGIC)

    # By default a row group's whole column is read at once, and then kept.
    def opened() -> pq.ParquetFile:
        return pq.ParquetFile(
            pa.OSFile(file),
            pre_buffer=False,
            buffer_size=_PARQUET_BUFFER_BYTES,
            page_checksum_verification=True,
        )

    return _table_of_parquet(file, opened)


def _table_of_parquet(where: str, opened: Callable[[], pq.ParquetFile]) -> Table:
    def chunks(name: str) -> Iterator[pa.Array]:
        with reading(where, "Parquet"):
            file = opened()
            step = 1
            for group in range(file.num_row_groups):
                # Not the column's own metadata: pyarrow aborts the process if that is damaged.
                sizes = file.metadata.row_group(group)
                most = _rows_within_budget(sizes.num_rows, sizes.total_byte_size)
                for batch in file.iter_batches(min(step, most), [group], [name], use_threads=False):
                    column = batch.column(name)
                    yield column
                    # Encoded sizes can hide any expansion, so each batch is sized by the last.
                    nbytes = _PARQUET_OVERHEAD * column.get_total_buffer_size()
                    step = min(most, 4 * step, _rows_within_budget(len(column), nbytes))
                    file.reader.set_batch_size(step)

    with reading(where, "Parquet"):
        file = opened()
        return Table(where, "Parquet", file.schema_arrow, file.metadata.num_rows, chunks)


def _rows_within_budget(row_count: int, nbytes: int) -> int:
    return max(1, min(BLOCK_ELEMENTS, BLOCK_BYTES * row_count // max(1, nbytes)))


def _mapped(file: str) -> mmap.mmap:
    with open(file, "rb") as stream:
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)


def _table_of_ipc(file: str, is_stream: bool) -> Table:
    # Mapped, since one batch may be the whole file. Asking for one field would copy that.
    def opened(data: Any) -> Any:
        return (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(pa.py_buffer(data))

    def chunks(name: str) -> Iterator[pa.Array]:
        with reading(file, "Arrow IPC"):
            data = _mapped(file)
            reader = opened(data)
            if not is_stream:
                reader = map(reader.get_batch, range(reader.num_record_batches))
            for batch in reader:
                column = batch.column(name)
                column.validate(full=True)  # Arrow trusts offsets, and a bad one would crash it.
                for chunk in bounded_slices(column):
                    data.madvise(mmap.MADV_DONTNEED)
                    yield chunk

    with reading(file, "Arrow IPC"):
        return Table(file, "Arrow IPC", opened(_mapped(file)).schema, None, chunks)
