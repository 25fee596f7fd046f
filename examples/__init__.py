"""Programs that show how the toolkit is used."""
