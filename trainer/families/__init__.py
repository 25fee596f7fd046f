"""Model families. Each implements `base.ModelFamily`, and none imports another."""
