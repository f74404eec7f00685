"""Folders of Parquet and Arrow IPC files, each read as one table."""

import os

import pyarrow as pa

from tastore._exchange import folders
from tastore._exchange.arrow.files import MAGICS, WRITERS, file_source, table_of_file
from tastore._exchange.arrow.table_source import TableSource
from tastore._exchange.refusals import reading
from tastore._exchange.source import Source
from tastore._model.errors import InvalidArgumentError
from tastore._model.locations import PathLike


def path_source(path: PathLike) -> Source:
    """Open a Parquet or Arrow IPC file, or a folder of them, and refuse any other format."""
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


def folder_source(folder: str, files: list[str]) -> Source:
    """Join these files, with the columns that partitions such as ``year=2024/`` give."""
    tables = [table_of_file(os.path.join(folder, file)) for file in files]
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
    """Return, for each file, the keys and values that its path gives."""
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
