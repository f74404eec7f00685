"""The limits that the docs state."""

MAX_SIZE = 2**31 - 1  # TensorFlow's sizes are int32.
MAX_DIMENSION = 2**31 - 1
# Zarr's vlen codecs and Blosc count in int32; the margin is room for their framing.
MAX_ELEMENT_BYTES = 2**31 - 2**20
MAX_RANK = 31  # TensorStore reads 32 axes, and stacking adds one.
# Every entry of a ragged array has room for the largest rank, so that is small unless declared.
MAX_UNDECLARED_RAGGED_RANK = 8
MAX_ATTRS_BYTES = 16 * 2**20
MAX_FIELDS = 1024  # A flush writes a file for each.
