"""From an image to a verdict: quality checks, tiles, thresholds and the heat map."""
