"""What the quality engineer reads: suspects.csv and report.html."""
