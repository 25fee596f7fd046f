"""The screen's routes."""
