#!/bin/bash
# One torchrun on each node, which restarts the workers if one fails, and keeps the tables.
#     sbatch --nodes 4 --cpus-per-task 16 --mem 100G deploy/slurm-torchrun.sbatch \
#         --nproc-per-node 8 train.py
#SBATCH --ntasks-per-node=1 --requeue --open-mode=append

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun --cpus-per-task "${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit \
    torchrun --nnodes "$SLURM_JOB_NUM_NODES" --max-restarts 3 --rdzv-backend c10d \
    --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first:$((20000 + SLURM_JOB_ID % 9000))" "$@"
