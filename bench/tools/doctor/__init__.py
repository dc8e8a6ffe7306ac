"""`bench.doctor`: checks of a device before a large launch."""
