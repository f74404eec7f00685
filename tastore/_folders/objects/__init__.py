"""Arrays in object storage."""
