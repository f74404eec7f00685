"""Arrays in object storage.

`transport`, `settings` and `failures` also run in the small process that `relay` starts. So they
import nothing else of tastore, and import each other by relative names.
"""
