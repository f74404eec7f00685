"""The file formats of `tastore import` and `tastore export`."""
