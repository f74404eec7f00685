"""tastore and its peers behind one interface, each set up for speed per element.

A store is made for a list of float32 values, and knows their shapes. `stack` is a concat when they
are ragged. No store syncs or compresses unless it is asked to.
"""

import mmap
import os
import warnings

import h5py
import lmdb
import numpy as np
import tensorstore
import zarr
from tastore._engine.bulk import empty_result

import tastore


def aligned(shape):
    """Every peer that fills a result gets one aligned as tastore's own, which copies faster."""
    return empty_result(shape, np.dtype(np.float32))


class Store:
    share = 1.0  # Of the elements: the slow stores get fewer, to keep a run short.

    def __init__(self, path, shapes, **options):
        self.path, self.shapes, self.options = str(path), shapes, options
        self.count = len(shapes)
        self.ragged = len(set(shapes)) > 1
        self.shape = (
            (max(shape[0] for shape in shapes), *shapes[0][1:]) if self.ragged else shapes[0]
        )
        self.row_shape = (-1, *self.shape[1:]) if self.ragged else self.shape
        self.create()

    def written(self):
        """Called once, untimed, after the last write."""

    def close(self):
        pass

    def reopen(self):
        self.close()
        self.open()

    def gather(self, indices):
        out = aligned((len(indices), *self.shape))
        for position, index in enumerate(indices.tolist()):
            out[position] = self.read(index)
        return out


class Tastore(Store):
    name = "tastore"

    def create(self):
        shape = (None, *self.shape[1:]) if self.ragged else self.shape
        self.use(
            tastore.create(
                self.path, "float32", element_shape=shape, dynamic_size=True, **self.options
            )
        )

    def open(self):
        self.use(tastore.open(self.path))

    def use(self, ta):
        self.ta, self.write, self.read, self.gather = ta, ta.write, ta.read, ta.gather
        self.stack = ta.concat if self.ragged else ta.stack

    def close(self):
        self.ta.close()


class Bare(Store):
    """pwrite and a memory map, with no lock, index or checksum: the limit."""

    name = "bare"

    def create(self):
        self.fd = os.open(self.path, os.O_RDWR | os.O_CREAT)
        self.offsets = np.cumsum([0] + [4 * int(np.prod(shape)) for shape in self.shapes]).tolist()

    def write(self, index, value):
        os.pwrite(self.fd, value, self.offsets[index])

    def written(self):
        flat = np.frombuffer(mmap.mmap(self.fd, 0, access=mmap.ACCESS_READ), np.float32)
        self.array = flat.reshape(self.row_shape if self.ragged else (-1, *self.shape))
        self.starts = [offset // self.array.strides[0] for offset in self.offsets]

    def open(self):
        self.fd = os.open(self.path, os.O_RDONLY)
        self.written()

    def close(self):
        self.array = None
        os.fsync(self.fd)
        os.close(self.fd)

    def read(self, index):
        if self.ragged:
            return self.array[self.starts[index] : self.starts[index + 1]].copy()
        return self.array[index].copy()

    def gather(self, indices):
        return self.array.take(indices, 0, aligned((len(indices), *self.shape)), "clip")

    def stack(self):
        out = aligned(self.array.shape)
        step = max(1, 2**20 // out.strides[0])  # One huge memcpy is slower.
        for start in range(0, len(out), step):
            out[start : start + step] = self.array[start : start + step]
        return out


class Lmdb(Store):
    """One transaction for each write, read or gather; values are copied once, out of the map."""

    name = "LMDB"

    def create(self):
        self.env = lmdb.open(self.path, map_size=2**34, **{"sync": False} | self.options)

    def open(self):
        self.env = lmdb.open(self.path, readonly=True)

    def close(self):
        if not self.env.flags()["readonly"]:
            self.env.sync(True)
        self.env.close()

    def write(self, index, value):
        with self.env.begin(write=True) as transaction:
            transaction.put(index.to_bytes(8), value.data)

    def read(self, index):
        with self.env.begin(buffers=True) as transaction:
            stored = transaction.get(index.to_bytes(8))
            return np.ndarray(self.shapes[index], np.float32, stored).copy()

    def gather(self, indices):
        out = aligned((len(indices), *self.shape))
        with self.env.begin(buffers=True) as transaction:
            self.fill(out, (transaction.get(index.to_bytes(8)) for index in indices.tolist()))
        return out

    def stack(self):
        rows = sum(shape[0] for shape in self.shapes) if self.ragged else 0
        out = aligned((rows, *self.shape[1:]) if rows else (self.count, *self.shape))
        with self.env.begin(buffers=True) as transaction:
            self.fill(out, transaction.cursor().iternext(keys=False))
        return out

    @staticmethod
    def fill(out, values):
        target, start = out.reshape(-1).data.cast("B"), 0
        for stored in values:
            stop = start + len(stored)
            target[start:stop] = stored
            start = stop


class H5py(Store):
    """A chunk per element, written directly; ragged elements are variable-length rows."""

    name = "h5py"
    share = 0.25

    def create(self):
        self.file = h5py.File(self.path, "w", libver="latest")
        if self.ragged:
            self.data = self.file.create_dataset("a", (self.count,), h5py.vlen_dtype(np.float32))
        else:
            shape, chunks = (self.count, *self.shape), (1, *self.shape)
            self.data = self.file.create_dataset("a", shape, np.float32, chunks=chunks)

    def open(self):
        self.file = h5py.File(self.path, "r")
        self.data = self.file["a"]

    def close(self):
        self.file.close()

    def write(self, index, value):
        self.data[index] = value.reshape(-1) if self.ragged else value

    def read(self, index):
        return self.data[index].reshape(self.shapes[index]) if self.ragged else self.data[index]

    def stack(self):
        return np.concatenate(self.data[:]).reshape(self.row_shape) if self.ragged else self.data[:]


class TensorStore(Store):
    """Zarr 3 with a chunk per element; ragged elements are padded to the longest."""

    name = "TensorStore"
    share = 0.1

    def spec(self):
        store = {"driver": "file", "path": self.path}
        return {"driver": "zarr3", "kvstore": store, "context": {"file_io_sync": False}}

    def create(self):
        layout = tensorstore.ChunkLayout(chunk_shape=(1, *self.shape))
        shape = (self.count, *self.shape)
        self.data = tensorstore.open(
            self.spec(), create=True, dtype=tensorstore.float32, shape=shape, chunk_layout=layout
        ).result()

    def open(self):
        self.data = tensorstore.open(self.spec()).result()

    def write(self, index, value):
        self.data[index, : len(value)].write(value).result()

    def read(self, index):
        return self.data[index, : self.shapes[index][0]].read().result()

    def gather(self, indices):
        return self.data[indices].read().result()

    def stack(self):
        padded = self.data.read().result()
        if self.ragged:
            return np.concatenate([a[: s[0]] for a, s in zip(padded, self.shapes, strict=True)])
        return padded


class Zarr(Store):
    """A chunk per element; ragged elements are variable-length bytes.

    It gathers element by element, since `oindex` is many times slower on large chunks.
    """

    name = "zarr"
    share = 0.05

    def create(self):
        shape, dtype = ((), "variable_length_bytes") if self.ragged else (self.shape, "float32")
        with warnings.catch_warnings(action="ignore"):
            self.data = zarr.create_array(
                self.path,
                shape=(self.count, *shape),
                chunks=(1, *shape),
                dtype=dtype,
                compressors=None,
                config={"write_empty_chunks": True},
            )

    def open(self):
        self.data = zarr.open_array(self.path, mode="r")

    def write(self, index, value):
        if self.ragged:
            self.data[index : index + 1] = np.array([value.tobytes()], object)
        else:
            self.data[index] = value

    def read(self, index):
        if self.ragged:
            return np.ndarray(
                self.shapes[index], np.float32, self.data[index : index + 1][0]
            ).copy()
        return self.data[index]

    def stack(self):
        if self.ragged:
            return np.frombuffer(b"".join(self.data[:]), np.float32).reshape(self.row_shape)
        return self.data[:]


STORES = [Tastore, Bare, Lmdb, H5py, TensorStore, Zarr]
