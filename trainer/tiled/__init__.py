"""What the anomaly and dense families share: tile geometry, a frozen trunk and a memory bank."""
