"""The formula language: parser, R's term algebra and the function registry."""
