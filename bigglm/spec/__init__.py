"""The model specification: formula, family, penalties and covariance, parsed and validated."""
