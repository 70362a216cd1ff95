"""Compiled loops over arrays and scalars. Importing a module here imports numba, which is slow."""
