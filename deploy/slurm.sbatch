#!/bin/bash
# Each task is a worker, and each node gets one server.
#     sbatch --nodes 4 --ntasks-per-node 8 --cpus-per-task 2 --mem 100G deploy/slurm.sbatch train.py
#SBATCH --requeue --open-mode=append

# srun does not take --cpus-per-task from sbatch in every release of Slurm.
srun --cpus-per-task "${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit python "$@"
