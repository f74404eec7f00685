"""Arrow, in and out.

`export` turns elements into record batches. On the way in, `objects`, `files` and `folders` find
tables, `table_source` joins them, and `column` turns their rows into elements.
"""
