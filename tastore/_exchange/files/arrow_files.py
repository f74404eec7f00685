"""Parquet and Arrow IPC files, and folders of them."""

import functools
import mmap
import os
from collections.abc import Callable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from tastore._exchange.arrow.layout import Path
from tastore._exchange.arrow.slicing import bounded_slices
from tastore._exchange.arrow.table_source import Table, TableSource
from tastore._exchange.files import folders
from tastore._exchange.source import Source, reading
from tastore._model.errors import InvalidArgumentError
from tastore._model.indices import BLOCK_BYTES, BLOCK_ELEMENTS
from tastore._model.locations import PathLike

_PARQUET_MAGIC, _IPC_FILE_MAGIC, _IPC_STREAM_MAGIC = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
MAGICS = (_PARQUET_MAGIC, _IPC_FILE_MAGIC, _IPC_STREAM_MAGIC)
_PARQUET_BUFFER_BYTES = 2**20
_PARQUET_OVERHEAD = 2  # Decoding keeps two levels beside each value.

_new_parquet = functools.partial(pq.ParquetWriter, use_dictionary=False, write_page_checksum=True)
WRITERS: dict[str, Callable[[IO[bytes], pa.Schema], Any]] = {
    ".parquet": _new_parquet,
    ".pq": _new_parquet,
    ".arrow": pa.ipc.new_file,
    ".feather": pa.ipc.new_file,
    ".ipc": pa.ipc.new_file,
    ".arrows": pa.ipc.new_stream,
}


def path_source(path: PathLike) -> Source:
    """Open a file or a folder, for which only tables will do."""
    location = folders.local_path(path, "import from")
    if not os.path.isdir(location):
        return file_source(location)
    if any(os.path.exists(os.path.join(location, mark)) for mark in folders.ZARR_MARKS):
        raise InvalidArgumentError(
            f"Cannot import {location} as Arrow: it is a Zarr or tastore array. Use tastore import."
        )
    files = folders.data_files(location)
    if not (parts := table_files(location, files)):
        raise InvalidArgumentError(
            f"Cannot import {location}: it has no Parquet or Arrow files. For other formats, use "
            "tastore import."
        )
    source = folder_source(location, parts)
    others = set(files).difference(parts)
    source.unread_files = [file for file in files if file in others and not _is_marker(file)]
    return source


def file_source(file: str) -> Source:
    return TableSource(file, [_table_of_file(file)])


def folder_source(folder: str, files: list[str]) -> Source:
    """Join these files, with the columns that partitions such as ``year=2024/`` give."""
    tables = [_table_of_file(os.path.join(folder, file)) for file in files]
    if any("=" in os.path.dirname(file) for file in files):
        with reading(folder, "a partitioned table"):
            keys = _partitions(folder, files)
            for at, table in enumerate(tables):
                own = {
                    name: key for name, key in keys[at].items() if name not in table.schema.names
                }
                tables[at] = table._replace(partition=own)
    return TableSource(folder, tables)


def _partitions(folder: str, files: list[str]) -> list[dict[str, pa.Scalar]]:
    from pyarrow import dataset, fs  # They are slow to import.

    options = dataset.FileSystemFactoryOptions(folder, dataset.partitioning(flavor="hive"))
    paths = [os.path.join(folder, file) for file in files]
    factory = dataset.FileSystemDatasetFactory(
        fs.LocalFileSystem(), paths, dataset.ParquetFileFormat(), options
    )
    schema = factory.inspect(fragments=0)  # From the paths alone, so whatever the files' format.
    partitioning = dataset.HivePartitioning(schema)
    found = (dataset.get_partition_keys(partitioning.parse(file)) for file in files)
    return [{f.name: pa.scalar(keys.get(f.name), f.type) for f in schema} for keys in found]


def table_files(folder: str, files: list[str]) -> list[str]:
    """Pick the parts of a table: by name, so that a broken one is noticed, or else by contents."""
    # In Hugging Face's own cache, the results of map and shuffle lie beside a dataset's files.
    datasets = {os.path.dirname(file) for file in files if file.endswith("dataset_info.json")}
    files = [
        file
        for file in files
        if os.path.dirname(file) not in datasets or not os.path.basename(file).startswith("cache-")
    ]
    named = {file for file in files if folders.suffix_of(file) in WRITERS}

    def is_part(file: str) -> bool:
        path = os.path.join(folder, file)
        is_backup = bool(named) and folders.suffix_of(os.path.splitext(file)[0]) in WRITERS
        if is_backup or _is_marker(file) or not os.path.isfile(path):
            return False
        return folders.first_bytes(path).startswith(MAGICS)

    return [file for file in files if file in named or is_part(file)]


def _is_marker(file: str) -> bool:
    """Tell ``_SUCCESS`` and ``_metadata``, which looks like Parquet, from data."""
    return os.path.basename(file).startswith("_")


def _table_of_file(file: str) -> Table:
    """Open a Parquet file, an IPC file or an IPC stream, whatever it is named."""
    head = folders.first_bytes(file)
    if head.startswith((_IPC_FILE_MAGIC, _IPC_STREAM_MAGIC)):
        return _table_of_ipc(file, is_stream=head.startswith(_IPC_STREAM_MAGIC))

    # By default a row group's whole column is read at once, and then kept.
    def opened() -> pq.ParquetFile:
        return pq.ParquetFile(
            pa.OSFile(file),
            pre_buffer=False,
            buffer_size=_PARQUET_BUFFER_BYTES,
            page_checksum_verification=True,
        )

    return table_of_parquet(file, opened)


def table_of_parquet(where: str, opened: Callable[[], pq.ParquetFile]) -> Table:
    def batches(paths: list[Path]) -> Iterator[pa.RecordBatch]:
        with reading(where, "Parquet"):
            file = opened()
            names = [_parquet_name(file.schema_arrow, path) for path in paths]
            step = 1
            for group in range(file.num_row_groups):
                # Not the column's own metadata: pyarrow aborts the process if that is damaged.
                sizes = file.metadata.row_group(group)
                most = _rows_within_budget(sizes.num_rows, sizes.total_byte_size)
                for batch in file.iter_batches(min(step, most), [group], names, use_threads=False):
                    yield batch
                    # Encoded sizes can hide any expansion, so each batch is sized by the last.
                    nbytes = _PARQUET_OVERHEAD * batch.get_total_buffer_size()
                    step = min(most, 4 * step, _rows_within_budget(len(batch), nbytes))
                    file.reader.set_batch_size(step)

    with reading(where, "Parquet"):
        file = opened()
        return Table(where, "Parquet", file.schema_arrow, file.metadata.num_rows, batches)


def _parquet_name(schema: pa.Schema, path: Path) -> str:
    """Name as little as Parquet can read alone: a struct's member, but a whole list."""
    type_, depth = schema.field(path[0]).type, 1
    while depth < len(path) and pa.types.is_struct(type_):
        type_, depth = type_.field(path[depth]).type, depth + 1
    return ".".join(path[:depth])


def _rows_within_budget(row_count: int, nbytes: int) -> int:
    return max(1, min(BLOCK_ELEMENTS, BLOCK_BYTES * row_count // max(1, nbytes)))


def _table_of_ipc(file: str, is_stream: bool) -> Table:
    # Mapped, since one batch may be the whole file. Asking for one field would copy that.
    def opened() -> tuple[mmap.mmap, Any]:
        with open(file, "rb") as stream:
            data = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        return data, (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(pa.py_buffer(data))

    def batches(paths: list[Path]) -> Iterator[pa.RecordBatch]:
        with reading(file, "Arrow IPC"):
            data, reader = opened()
            if not is_stream:
                reader = map(reader.get_batch, range(reader.num_record_batches))
            for whole in reader:
                batch = whole.select(list({path[0] for path in paths}))
                batch.validate(full=True)  # Arrow trusts offsets, and a bad one would crash it.
                for part in bounded_slices(batch):
                    data.madvise(mmap.MADV_DONTNEED)
                    yield part

    with reading(file, "Arrow IPC"):
        return Table(file, "Arrow IPC", opened()[1].schema, None, batches)
