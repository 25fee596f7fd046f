"""Labelled images as plants store them. `registry.py` lists the importers."""
