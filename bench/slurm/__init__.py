"""Everything that knows about SLURM."""
