"""The file formats of ``tastore import`` and ``tastore export``.

Those commands start in `imports` and `exports`. To read a new format of named arrays, give it a
`tensors.Format`, and recognise it in `formats`.
"""
