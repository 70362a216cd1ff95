"""Response distributions and link functions. Nothing outside asks which one it holds."""
