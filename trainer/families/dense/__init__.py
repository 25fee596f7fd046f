"""Models that segment defects, for defects that are small in the frame or few in number."""
