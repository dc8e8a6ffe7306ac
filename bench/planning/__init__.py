"""From a protocol and a grid to run specs."""
