"""Translate a fitted model into one SQL expression."""
