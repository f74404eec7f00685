"""Reading HDF5 files, through h5py."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO, Any

import numpy as np

from tastore._exchange.files.tensors import Contents, Format, Rows, Tensor
from tastore._exchange.metadata import NOT_KEPT
from tastore._model.dtypes import BYTES, STR, DType
from tastore._model.errors import DTypeError
from tastore._model.extras import require
from tastore._model.indices import Block

_MAGIC = b"\x89HDF\r\n\x1a\n"
# It follows a block of the user's, if there is one, as in MATLAB's files.
_MAGIC_OFFSETS = (0, *(2**power for power in range(9, 25)))


def is_hdf5(stream: IO[bytes]) -> bool:
    """Look for the magic without h5py, so that the error can name that extra if it is absent."""
    return any(stream.seek(at) == at and stream.read(8) == _MAGIC for at in _MAGIC_OFFSETS)


def _open(file: str, opened: ExitStack) -> Contents:
    h5py = require("h5py", "hdf5")
    root = opened.enter_context(h5py.File(file, "r"))
    names: list[str] = []
    root.visit_links(names.append)
    tensors, attrs = {}, _attrs(root)
    of_groups: dict[str, Any] = {}
    for name in names:
        if isinstance(node := root.get(name), h5py.Group):
            of_groups |= {f"{name.replace('/', '.')}.{key}": NOT_KEPT for key in node.attrs}
        elif isinstance(node, h5py.Dataset) and node.shape is not None:
            for path in _members(node.dtype):
                tensors[".".join((name, *path))] = functools.partial(_tensor, root, name, path)
    return Contents(tensors, records_options={"attrs": attrs}, metadata=attrs | of_groups)


def _members(dtype: DType) -> Iterator[tuple[str, ...]]:
    """Yield the path to each member of a compound type, or one empty path."""
    if dtype.base.names is None:
        yield ()
    for name in dtype.base.names or ():
        yield from ((name, *path) for path in _members(dtype.base[name]))


def _tensor(root: Any, name: str, path: tuple[str, ...], opened: ExitStack) -> Tensor:
    h5py, dataset = require("h5py", "hdf5"), root[name]
    shape, dtype = dataset.shape + dataset.dtype.shape, dataset.dtype.base
    for member in path:
        shape, dtype = shape + dtype[member].shape, dtype[member].base
    text, varying = h5py.check_string_dtype(dtype), h5py.check_vlen_dtype(dtype)
    if text is not None:  # h5py gives bytes either way, which casting to str decodes.
        dtype, varying = STR if text.encoding == "utf-8" else BYTES, None
    elif varying is not None:
        shape, dtype = (*shape, None), np.dtype(varying)
        if not dtype.isnative:
            raise DTypeError(
                f"Cannot import dataset {name!r} of {root.filename}: h5py misreads big-endian "
                "values of variable length. Write them little-endian."
            )

    def read(rows: Rows) -> Block:
        values = (dataset.fields(list(path[:1])) if path else dataset)[rows]
        for member in path:
            values = values[member]
        if varying is None or values.dtype != object:
            return np.asarray(values)
        items = values.tolist()
        return [np.asarray(item) for item in items] if values.ndim else np.asarray(items)

    return Tensor(shape, dtype, read, (dataset.chunks or (1,))[0], _attrs(dataset))


def _attrs(node: Any) -> dict[str, Any]:
    return {key: _plain(value) for key, value in node.attrs.items()}


def _plain(value: Any) -> Any:
    """Return an attribute in Python's own types, with bytes as text."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


HDF5 = Format("HDF5", "dataset", _open)
