"""Networks, and the one loop that trains them for every method."""
