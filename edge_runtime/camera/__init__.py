"""The camera file: controls, and the corrections applied to each frame."""
