"""Statistics on arrays: intervals, metrics and temperature scaling."""
