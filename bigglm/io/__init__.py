"""Storage and data sources: files and frames as re-readable sequences of work units."""
