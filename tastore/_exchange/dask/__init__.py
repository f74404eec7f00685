"""Reading an array as a Dask collection, and writing one from it."""
