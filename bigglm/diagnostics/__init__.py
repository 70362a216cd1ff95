"""Goodness-of-fit diagnostics: tables, their plots, and an HTML report."""
