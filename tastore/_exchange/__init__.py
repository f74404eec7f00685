"""Getting arrays and records into and out of other tools.

An import reads from a `source.Source`: named columns that stream in blocks. `importing` makes an
array of one column, and `importing_records` makes records of several. `arrow` provides the source
for tables, and `files` that for files of named arrays. Exports read through `exporting`.
"""
