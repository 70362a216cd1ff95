"""Hypothesis tests, marginal effects, rating tables and summaries of a fitted model."""
