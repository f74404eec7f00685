"""One log and its columns: reading them from one state, and changing them in one commit.

`Store` is the way in. It hands out a `View` to read, on which a `Transaction` writes. Nothing here
knows TensorFlow's rules.
"""
