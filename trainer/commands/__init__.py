"""One module for each `trainer` command."""
