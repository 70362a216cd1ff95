"""The design matrix: its construction from a formula and data, and products with it."""
