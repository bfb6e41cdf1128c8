"""Burst kinetics: the telegraph fit, its profile likelihood intervals, and tests of differences."""
