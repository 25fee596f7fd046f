"""Fitting a camera file to a camera, and making training images as a station would see them."""
