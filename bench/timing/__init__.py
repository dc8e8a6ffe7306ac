"""Timing the harness against the usual ways to train and score."""
