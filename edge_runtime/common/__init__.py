"""Files, images, names and threads: utilities that every subpackage may import."""
