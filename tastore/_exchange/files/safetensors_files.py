"""safetensors files, in and out."""

import functools
import json
import math
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from tastore._array import blocks
from tastore._array.tensor_array import TensorArray
from tastore._exchange.exporting import Arrays, common_shape, element_shapes, value_blocks
from tastore._exchange.facts import attrs_of
from tastore._exchange.files.tensors import Contents, Format, Key, Remapped, Tensor
from tastore._model.casting import to_numpy
from tastore._model.dtypes import Array, as_dtype, dtype_name
from tastore._model.errors import DTypeError, InvalidArgumentError
from tastore._model.extras import Advance, require
from tastore._model.shapes import Shape

_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_DTYPES = {code: name for name, code in _CODES.items()}
_OWN_KEY = "tastore"  # In the metadata: each array's attrs, and which arrays are ragged.
_MAX_HEADER_BYTES = 100_000_000  # The library reads no more.


def is_safetensors(head: bytes) -> bool:
    """It has no magic, but starts with the small 64-bit length of a JSON object."""
    return head[4:9] == b"\0\0\0\0{"


def _open(file: str, opened: ExitStack) -> Contents:
    safe_open = require("safetensors", "safetensors").safe_open
    maps = functools.cache(lambda framework: Remapped(lambda: safe_open(file, framework)))
    metadata, names = maps("np").get().metadata() or {}, maps("np").get().keys()
    own = json.loads(metadata.pop(_OWN_KEY, "{}"))
    ragged = [name for name, facts in own.items() if facts["ragged"]]
    numbered = [f"{ragged[0]}.{index}" for index in range(len(names))] if ragged else []
    are_elements = bool(names) and set(numbered) == set(names)

    def tensor(name: str, opened: ExitStack) -> Tensor:
        found = maps("np").get().get_slice(name)
        code, shape = found.get_dtype(), tuple(found.get_shape())
        if code not in _DTYPES:
            raise DTypeError(
                f"Cannot import tensor {name!r} of {file}: its type {code} packs several values "
                "into a byte. Convert it to a wider type first."
            )
        dtype, framework = as_dtype(_DTYPES[code]), "np"
        if code.startswith("F8"):  # The library reads these only as PyTorch tensors.
            require("torch", "torch")
            framework = "pt"

        def read(key: Key) -> Array:
            wanted = shape if key is ... else (key.stop - key.start, *shape[1:])
            if 0 in wanted:  # The library refuses to slice an empty axis.
                return np.empty(wanted, dtype)
            source = maps(framework).get(math.prod(wanted) * dtype.itemsize)
            return to_numpy(source.get_tensor(name) if key is ... else source.get_slice(name)[key])

        attrs = own.get(ragged[0] if are_elements else name, {}).get("attrs", {})
        return Tensor(shape, dtype, read, attrs=dict(sorted(metadata.items())) | attrs)

    ordered = numbered if are_elements else names
    return Contents({name: functools.partial(tensor, name) for name in ordered}, are_elements)


SAFETENSORS = Format("safetensors", "tensor", _open)


def export_safetensors(arrays: Arrays, size: int, target: Path, advance: Advance) -> None:
    """Write the header and then the values. The library's writer needs them all in memory."""
    # The widest first, so that every tensor is aligned.
    arrays = dict(sorted(arrays.items(), key=lambda item: -item[1].dtype.itemsize))
    with target.open("wb") as stream:
        stream.seek(8)
        length = nbytes = 0
        for text, end in _header(arrays, size):
            length, nbytes = length + stream.write(text.encode()), end
            if length > _MAX_HEADER_BYTES - 8:
                raise InvalidArgumentError(
                    f"Cannot export {size:,} elements of varying shapes as safetensors: each is a "
                    f"tensor, and the header would pass {_MAX_HEADER_BYTES:,} bytes. Export them "
                    "as .parquet or .arrow."
                )
        length += stream.write(b" " * (-length % 8))
        done = 0
        for ta in arrays.values():
            for block in value_blocks(ta, size):
                for part in block if isinstance(block, list) else [block]:
                    stream.write(part.reshape(-1).view(np.uint8).data)
                advance((done + len(block)) // len(arrays) - done // len(arrays))
                done += len(block)
        if stream.tell() != 8 + length + nbytes:
            raise InvalidArgumentError(
                "Cannot export as safetensors: an element changed its shape meanwhile. Export it "
                "again."
            )
        stream.seek(0)
        stream.write(length.to_bytes(8, "little"))


def _header(arrays: Arrays, size: int) -> Iterator[tuple[str, int]]:
    """Yield the JSON in parts, each with the bytes that its tensors so far take."""
    own: dict[str, Any] = {
        name: {"ragged": ta.layout == "ragged" and size > 0, "attrs": attrs_of(ta)}
        for name, ta in arrays.items()
    }
    yield '{"__metadata__":' + json.dumps({_OWN_KEY: json.dumps(own)}), 0
    stop = 0
    for name, ta in arrays.items():
        if (code := _CODES.get(dtype_name(ta.dtype))) is None:
            raise DTypeError(
                f"Cannot export {blocks.name_of(ta)} as safetensors, which has no "
                f"{dtype_name(ta.dtype)}. Export it as .parquet or .arrow."
            )
        for key, shape in _tensors(name, ta, size, own[name]["ragged"]):
            start, stop = stop, stop + math.prod(shape) * ta.dtype.itemsize
            entry = {"dtype": code, "shape": shape, "data_offsets": (start, stop)}
            yield f",{json.dumps(key)}:{json.dumps(entry, separators=(',', ':'))}", stop
    yield "}", stop


def _tensors(name: str, ta: TensorArray, size: int, ragged: bool) -> Iterator[tuple[str, Shape]]:
    if ragged:
        yield from ((f"{name}.{at}", shape) for at, shape in enumerate(element_shapes(ta, size)))
    else:
        yield name, (size, *common_shape(ta, size))
