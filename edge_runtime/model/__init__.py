"""The model file, its input specification and its variants."""
