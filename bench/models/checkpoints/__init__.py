"""Reading weights that were saved by other code."""
