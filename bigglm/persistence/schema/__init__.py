"""The model file's schema. Every key is a string literal, and is part of the file format."""
