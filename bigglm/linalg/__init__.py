"""Information and covariance matrices in factored forms that avoid dense p × p storage."""
