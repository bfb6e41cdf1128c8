"""Helpers that the tests and the benchmarks share. Editable installs have this package; the wheel does not."""
