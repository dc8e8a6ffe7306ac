"""Finding the missing work, and running it in local workers or SLURM jobs."""
