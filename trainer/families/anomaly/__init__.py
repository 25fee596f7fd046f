"""Models that are trained on good parts alone."""
