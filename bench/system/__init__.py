"""The machine that work runs on, and SLURM's queue."""
