"""Matplotlib figures of the diagnostic tables."""
