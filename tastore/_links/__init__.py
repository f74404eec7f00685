"""Arrays, or records, joined end to end without a copy: a read-only store with versions."""
