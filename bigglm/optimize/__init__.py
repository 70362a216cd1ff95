"""Optimizers. Each is a generator that yields evaluation requests, and reads no rows."""
