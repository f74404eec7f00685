"""The bytes of each file. Nothing here opens one."""
