#!/bin/bash
# Table 1 of the QUB paper with plain sbatch: 31 rows at 3 seeds, one run a task.
#
# With fatbench's environment active, fetch the data once on the login node, then submit:
#
#     python -m bench.run --grid table1 --protocol qub-cifar10 --fetch
#     sbatch --partition=PARTITION slurm/table1.sbatch
#
# Arguments after the script's name go to bench.run. Submit it again to retry: finished work is never repeated.
# Tasks run the code as it is when they start. For a snapshot, use bench.run --emit-sbatch.

#SBATCH --job-name=fatbench-table1
#SBATCH --array=0-92
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
#SBATCH --mem=16G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=USR2@120
#SBATCH --open-mode=append
#SBATCH --output=fatbench-%A_%a.log

# Through srun, since the warning before the time limit reaches job steps only.
srun --unbuffered --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    python -m bench.run --grid table1 --protocol qub-cifar10 --array-task "$@"
