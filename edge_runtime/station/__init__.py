"""A running station. `app.py` constructs it, and `inspection_loop.py` is its core."""
