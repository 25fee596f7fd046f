"""`edge-calibrate verify`: the acceptance test and its report."""
