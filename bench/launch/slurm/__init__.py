"""Submitting, following and cancelling SLURM jobs."""
