"""Dask, in and out."""
