"""How large an image file may be. Apart from the reader, as OpenCV must be told before it loads."""

MAX_FILE_BYTES = 512 * 2**20
MAX_PIXELS = 16384 * 8192
"""Admits a frame from a 16k line-scan camera, and takes at most 800 MB once decoded."""
MAX_TILED_PIXELS = 8192 * 4096
"""Of a frame for a patch model, whose time grows with the area."""
