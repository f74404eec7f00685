"""Local files and folders to import: which files hold a folder's data, and in what order."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tastore._exchange.refusals import listed, reading
from tastore._model.errors import InvalidArgumentError
from tastore._model.locations import PathLike, is_url, local_location

ZARR_MARKS = frozenset({"zarr.json", ".zarray", ".zgroup"})
# Such a table keeps the files of its old versions, and only its log tells which rows count.
_TABLE_LOGS = {
    "_delta_log": "Delta Lake",
    ".hoodie": "Hudi",
    "metadata/*.metadata.json": "Iceberg",
    "_versions/*.manifest": "Lance",
}


def local_path(path: PathLike, action: str) -> str:
    """Return the absolute path, and refuse a URL."""
    if is_url(path):
        raise InvalidArgumentError(
            f"Cannot {action} a URL: only tastore arrays can be in object storage. Use a local "
            "path, or tastore copy for an array."
        )
    return local_location(path)


def first_bytes(file: str) -> bytes:
    """Return enough of a file to tell its format."""
    if os.path.exists(file) and not os.path.isfile(file):
        raise InvalidArgumentError(f"Cannot import {file}: it is a pipe or a device, not a file.")
    with reading(file, "a file"), open(file, "rb") as stream:
        return stream.read(9)


def natural_key(name: str) -> tuple[list[Any], str]:
    """Sort 2 before 10, whatever the case."""
    parts = re.split(r"([0-9]+)", os.path.splitext(name)[0].casefold())
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], name


def suffix_of(file: str) -> str:
    return os.path.splitext(file)[1].lower()


def data_files(folder: str) -> list[str]:
    """List what may hold data, at any depth, relative to `folder` and in natural order.

    A folder that is not looked into, such as a Zarr or tastore array, ends in a slash.
    """
    with reading(folder, "a folder"):
        return list(_walk(Path(folder), "", ()))


def _walk(folder: Path, prefix: str, above: tuple[Path, ...]) -> Iterator[str]:
    """Yield the files, each behind `prefix`. `above` has the real paths of the outer folders."""
    names, real = os.listdir(folder), folder.resolve()
    if real in above:  # A link back up, to files that are listed already.
        return
    if above and ZARR_MARKS.intersection(names):
        yield prefix
        return
    for pattern, kind in _TABLE_LOGS.items():
        if pattern.split("/")[0] in names and any(folder.glob(pattern)):
            raise InvalidArgumentError(
                f"Cannot import {folder}: it is a {kind} table, whose files may hold deleted rows. "
                f"Open it with {kind}'s own library, and pass its batches to tastore.from_arrow."
            )
    if "dataset_dict.json" in names:
        splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
        raise InvalidArgumentError(
            f"Cannot import {folder}: it holds the splits {listed(splits)} of a Hugging Face "
            "dataset. Import the folder of one of them."
        )
    if (saved := _saved_dataset(folder) if "state.json" in names else None) is not None:
        yield from (prefix + name for name in saved)
        return
    for name in sorted((name for name in names if name[0] != "."), key=natural_key):
        # A broken link stays in, to be reported: skipping it would shift every later index.
        if not (folder / name).is_dir():
            yield prefix + name
        elif name[0] == "_" and "=" not in name:  # The workings of a job, such as _temporary.
            yield f"{prefix}{name}/"
        else:
            yield from _walk(folder / name, f"{prefix}{name}/", (*above, real))


def _saved_dataset(folder: Path) -> list[str] | None:
    """Return the files of a Hugging Face dataset. Caches and earlier saves may lie beside them."""
    text = (folder / "state.json").read_bytes()
    # Either mark will do, so that a state which was cut short is refused, and not passed over.
    if b"_data_files" not in text and not (folder / "dataset_info.json").exists():
        return None  # It is another program's state.
    with reading(str(folder / "state.json"), "the state of a Hugging Face dataset"):
        return [str(file["filename"]) for file in json.loads(text)["_data_files"]]
