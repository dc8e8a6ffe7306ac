"""`bench.speed`: training and scoring, timed against baselines."""
