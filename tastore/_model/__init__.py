"""The words that every layer shares: errors, dtypes, shapes, rows and limits."""
