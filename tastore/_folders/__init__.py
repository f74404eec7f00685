"""Where an array's files lie: a local folder, or a prefix in an object store."""
