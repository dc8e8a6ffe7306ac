"""`bench.evaluate --export`: a run as a RobustBench entry."""
