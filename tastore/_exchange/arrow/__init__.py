"""Arrow, in and out."""
