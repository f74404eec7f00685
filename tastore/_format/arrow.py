"""Writing an Arrow file."""

import pyarrow as pa

# Spelled out, or pyarrow would take them from environment variables.
_OPTIONS = pa.ipc.IpcWriteOptions(metadata_version=pa.MetadataVersion.V5, use_legacy_format=False)


def encode_batch(batch: pa.RecordBatch) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, batch.schema, options=_OPTIONS) as writer:
        writer.write_batch(batch)
    return bytes(sink.getvalue().to_pybytes())
