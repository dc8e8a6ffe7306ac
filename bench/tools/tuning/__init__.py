"""Tuning every row with one budget. study.py runs the trials that space.py draws."""
