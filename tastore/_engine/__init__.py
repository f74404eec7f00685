"""Files and bytes: shards, the index and commits. Nothing here knows TensorFlow's rules."""
