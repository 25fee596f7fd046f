"""Console output, progress, the cache directory and the model directory."""
