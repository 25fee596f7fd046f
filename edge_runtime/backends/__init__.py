"""Runners that turn a batch of tiles into logits, novelty and evidence."""
