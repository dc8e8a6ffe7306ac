"""Attacking a model and judging the result, for runs and external checkpoints alike."""
