"""Scoring one model outside a grid: a run, a foreign checkpoint or a RobustBench model."""
