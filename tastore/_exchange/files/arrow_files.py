"""Writing Parquet and Arrow IPC files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tastore._array import blocks
from tastore._array.tensor_array import TensorArray
from tastore._exchange.arrow.convert import to_arrow
from tastore._model.errors import DTypeError
from tastore._model.extras import Advance


def export_parquet(ta: TensorArray, size: int, target: Path, advance: Advance) -> None:
    def writer(sink: pa.NativeFile, schema: pa.Schema) -> pq.ParquetWriter:
        return pq.ParquetWriter(sink, schema, use_dictionary=False, write_page_checksum=True)

    try:
        _write(ta, target, advance, writer)
    except pa.ArrowInvalid as error:  # Such as seconds that overflow Parquet's milliseconds.
        raise DTypeError(
            f"Cannot export {blocks.name_of(ta)} as Parquet: {error}. Export it as .arrow."
        ) from None


def export_ipc_file(ta: TensorArray, size: int, target: Path, advance: Advance) -> None:
    _write(ta, target, advance, pa.ipc.new_file)


def export_ipc_stream(ta: TensorArray, size: int, target: Path, advance: Advance) -> None:
    _write(ta, target, advance, pa.ipc.new_stream)


def _write(
    ta: TensorArray,
    target: Path,
    advance: Advance,
    new_writer: Callable[[pa.NativeFile, pa.Schema], Any],
) -> None:
    reader = to_arrow(ta)
    with target.open("wb") as sink, new_writer(sink, reader.schema) as writer:
        for batch in reader:
            writer.write_batch(batch)
            advance(batch.num_rows)
