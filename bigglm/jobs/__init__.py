"""Scheduled refits: the job file, its gates, and the versions that it publishes."""
