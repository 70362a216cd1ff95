"""Value types that all packages share: arrays, columns, options and serialization."""
