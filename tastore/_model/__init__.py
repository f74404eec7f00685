"""What every layer shares: errors, dtypes, casts, shapes, entries and limits."""
