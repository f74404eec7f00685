"""Changing records. All fields go into one transaction, once all of them have been checked."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tastore._array.handle import Handle
from tastore._array.records.columns import Columns
from tastore._array.records.keys import Key
from tastore._array.values import Values, kept
from tastore._array.values.spool import Drained
from tastore._array.writing import header_after, put_blocks, values_for
from tastore._engine.transaction import Transaction
from tastore._engine.view import View
from tastore._model.casting import convert
from tastore._model.dtypes import Array
from tastore._model.entries import UNWRITTEN, WRITTEN, Header
from tastore._model.errors import (
    DTypeError,
    InvalidArgumentError,
    OutOfRangeError,
    ShapeError,
    UnknownFieldError,
)
from tastore._model.indices import BLOCK_BYTES, Indices, as_index_array, index_blocks
from tastore._model.limits import MAX_SIZE
from tastore._model.shapes import Shape, compatible
from tastore._rules import put
from tastore._rules.arguments import extremes, first_repeat, last_of_each, shown


class Batch(NamedTuple):
    """The values of `length` records, by field."""

    length: int
    values: dict[str, Values]


def as_record(columns: Columns, record: Any, may_lack: bool = False) -> dict[str, Array]:
    """Cast and check a record. If `may_lack`, it need not have every field."""
    _check_names(columns, record, "record", may_lack)
    arrays = {}
    for name, field in _named_in(columns, record):
        arrays[name] = array = convert(record[name], field.manifest.dtype, field.where)
        if array.shape != field.manifest.element_shape:
            _check_shape(columns, name, array.shape)
    return arrays


def as_batch(columns: Columns, batch: Any, lengths: Any, may_lack: bool = False) -> Batch:
    """Understand a mapping from each field to its values. It may run the user's code."""
    _check_names(columns, batch, "batch", may_lack)
    lengths = {} if lengths is None else _checked_lengths(columns, batch, lengths)
    given: dict[str, Values] = {}
    for name, field in _named_in(columns, batch):
        given[name] = values = values_for(field, batch[name], lengths.get(name))
        if len(given) == 1:
            first, count = name, len(values)
        elif len(values) != count:
            raise ShapeError(
                f"Cannot write to {columns.where}: the field {name!r} has {len(values)} values, "
                f"but {first!r} has {count}."
            )
        for shape in values.distinct_shapes() if count else ():
            if shape != field.manifest.element_shape:
                _check_shape(columns, name, shape)
    return Batch(count, given)


def drained(columns: Columns, records: Iterable[Any]) -> Batch:
    """Read an iterable of records to its end, in bounded memory."""
    folder, count = columns.handle.location, 0
    share = 4 * BLOCK_BYTES // max(4, len(columns.fields))
    spools = {
        name: Drained(f.manifest.dtype, f.where, folder, share)
        for name, f in columns.fields.items()
    }
    for count, record in enumerate(records, 1):
        _check_fits_ring(columns, count)
        for name, array in as_record(columns, record).items():
            spools[name].add_element(array)
    return Batch(count, dict(spools))


def write(columns: Columns, index: int | None, record: Any, replacing: bool) -> int:
    """Check a record and write it as `put_one` does."""
    store = columns.handle.writable_store
    arrays = as_record(columns, record, may_lack=replacing)
    # The kernel may have declined the record only for a cast, or for a new shape.
    done = columns.handle.write_quickly(index, arrays, replacing)
    return store.change(put_one, columns, index, arrays, replacing) if done is None else done


def put_one(
    view: View,
    columns: Columns,
    index: int | None,
    record: dict[str, Array],
    replacing: bool,
    is_key_checked: bool = False,
) -> int:
    """Write one record, after the last if `index` is None. Return its index, or a ring's count."""
    capacity, appended = columns.manifest.capacity, None
    if index is None and capacity:
        result, appended = view.appended, view.appended + 1
        index = result % capacity
    else:
        result = index = view.size if index is None else index
        if not 0 <= index < view.size:
            _check_index(view, columns, index)
        if (index < view.size and not replacing) or len(record) < len(columns.fields):
            _check_states(view, columns, np.array([index]), record, replacing)
    if columns.keys and columns.manifest.key in record and not is_key_checked:
        key = record[columns.manifest.key].item()
        columns.keys.check_unique(view, [key], [index] if index < view.size else [])
    transaction = Transaction(view)
    for name, value in record.items():
        transaction.put(index, value, columns.fields[name].number)
    transaction.commit(index + 1, appended)
    _renew_writer(view, columns)
    return result


def put_many(
    view: View, columns: Columns, indices: Indices | None, batch: Batch, replacing: bool
) -> Indices:
    """Write records, after the last if `indices` is None. Return their indices, or their counts."""
    capacity, appended, values = columns.manifest.capacity, None, batch.values
    if indices is None and capacity:
        _check_fits_ring(columns, batch.length)
        result: Indices = range(view.appended, appended := view.appended + batch.length)
        indices = as_index_array(result) % capacity
    else:
        result = indices = (
            range(view.size, view.size + batch.length) if indices is None else indices
        )
    put.check_value_count(columns.where, len(indices), batch.length)
    if not batch.length:
        return result
    lowest, highest = extremes(indices)
    if appended is None:
        _check_index(view, columns, lowest)
        _check_index(view, columns, highest)
        if not capacity and (repeated := first_repeat(indices)) is not None:
            if not replacing:
                put.check_slot(columns.where, repeated, WRITTEN, False, False)
            positions = last_of_each(as_index_array(indices))
            indices = as_index_array(indices)[positions]
            values = {name: kept(one, positions) for name, one in values.items()}
        is_free = len(values) == len(columns.fields) and (replacing or lowest >= view.size)
        for block in () if is_free else index_blocks(indices):
            _check_states(view, columns, block, values, replacing)
    transaction = Transaction(view)
    if columns.keys and columns.manifest.key in values:
        # Copies: the keys that were checked must be the ones that are written.
        keys = [key for block in values[columns.manifest.key].blocks() for key in _as_keys(block)]
        columns.keys.check_unique(view, keys, as_index_array(indices).tolist() if replacing else ())
        values = values | {columns.manifest.key: values_for(columns.keys.handle, keys)}
    for name, one in values.items():
        put_blocks(transaction, columns.fields[name].number, indices, one)
    transaction.commit(highest + 1, appended)
    if capacity and len(values) == len(columns.fields):
        _renew_writer(view, columns)
    return result


def refuse_in_ring(columns: Columns, op: str) -> None:
    if columns.manifest.capacity:
        raise InvalidArgumentError(
            f"Cannot {op} in {columns.where}: it is a ring. Use append or extend to add records, "
            "and replace or scatter(..., replace=True) to change them."
        )


def _renew_writer(view: View, columns: Columns) -> None:
    """Let the kernel run the next ops of this kind by itself, if it can: it knows no keys."""
    if columns.are_raw and not columns.keys:
        fields, handle = columns.fields.values(), columns.handle
        shapes = [one.accepted.setdefault(one.manifest.element_shape, set()) for one in fields]
        writer = handle.store.writer(view, shapes, 0 if columns.manifest.capacity else MAX_SIZE)
        handle.write_quickly, handle.overwrite_quickly = writer.write, writer.overwrite


def _as_keys(block: Any) -> list[Key]:
    return [one.item() for one in block] if isinstance(block, list) else list(block.tolist())


def _checked_lengths(columns: Columns, batch: Mapping[str, Any], lengths: Any) -> Mapping[str, Any]:
    if not isinstance(lengths, Mapping):
        raise DTypeError(
            f"lengths must map each padded field of {columns.where} to its lengths, got "
            f"{type(lengths).__name__}."
        )
    for name in lengths:
        if columns.field(name) and name not in batch:
            raise InvalidArgumentError(f"Got lengths for the field {name!r}, but no values.")
    return lengths


def _named_in(columns: Columns, given: Mapping[str, Any]) -> list[tuple[str, Handle]]:
    """In the fields' own order, in which the kernel keeps track of a whole record as one."""
    names = given.keys()
    return [(name, field) for name, field in columns.fields.items() if name in names]


def _check_names(columns: Columns, given: Any, kind: str, may_lack: bool) -> None:
    if type(given) is dict and given.keys() == columns.fields.keys():
        return
    if not isinstance(given, Mapping):
        raise DTypeError(
            f"A {kind} for {columns.where} must map field names to values, got "
            f"{type(given).__name__}."
        )
    names = list(given.keys())  # A TensorDict iterates over its rows.
    for name in names:
        if name not in columns.fields and isinstance(given[name], Mapping):
            raise UnknownFieldError(
                f"Cannot write to {columns.where}: the {kind} has a nested mapping under "
                f"{name!r:.200}. Give each member under its field's whole name, as a TensorDict's "
                'flatten_keys(".") does.'
            )
        columns.field(name)
    if not (may_lack and names):
        for name in [name for name in columns.fields if name not in names][:1]:
            raise InvalidArgumentError(
                f"Cannot write to {columns.where}: the {kind} lacks the field {name!r}."
            )


def _check_shape(columns: Columns, name: str, shape: Shape) -> None:
    field = columns.fields[name]
    if not compatible(shape, wanted := field.manifest.element_shape):
        raise ShapeError(
            f"Cannot write {field.where}: got a value of shape {shape} for one record, but its "
            f"shape is {wanted}. Reshape it; a Field has None for each dimension that varies."
        )
    header_after(field, Header(wanted), None, shape)


def _check_fits_ring(columns: Columns, count: int) -> None:
    if (capacity := columns.manifest.capacity) and count > capacity:
        raise InvalidArgumentError(
            f"Cannot add more than {capacity} records at once to {columns.where}: that is the "
            "capacity of the ring. Add them in smaller batches."
        )


def _check_index(view: View, columns: Columns, index: int) -> None:
    if columns.manifest.capacity and not 0 <= index < view.size:
        raise OutOfRangeError(
            f"Cannot replace index {shown(index)} of {columns.where}: the ring holds {view.size} "
            "records. The record that was appended as number n lies at n % capacity."
        )
    put.check_index(columns.where, index, view.size, dynamic=True, has_gradients=False)


def _check_states(
    view: View, columns: Columns, indices: Array, given: Mapping[str, Any], replacing: bool
) -> None:
    """A write needs an unwritten record, and a replace the values of the fields that it lacks."""
    if not replacing:
        states = view.entries(indices)["state"]
        for at in np.flatnonzero(states != UNWRITTEN)[:1]:
            put.check_slot(columns.where, int(indices[at]), int(states[at]), False, False)
    for name in [name for name in columns.fields if name not in given][:1]:
        states = view.of(columns.fields[name].number).entries(indices)["state"]
        for index in indices[states != WRITTEN][:1]:
            raise InvalidArgumentError(
                f"Cannot replace index {index} of {columns.where} without the field {name!r}: only "
                "a written record has values to keep."
            )
