#!/usr/bin/env bash
# From a clone: sbatch recipes/launch/slurm.sh many-gpus --data DATA --out RUN --cache CACHE --minutes 120
# It has not been run on a cluster. On SIGTERM a job saves a checkpoint, from which the same command resumes.
#SBATCH --job-name=clip-distill
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
set -euo pipefail

FIRST_NODE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export FIRST_NODE
# Single quotes defer the expansion, so that each node uses its own rank.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" bash -c 'exec accelerate launch \
    --config_file recipes/launch/many-nodes.yaml \
    --num_machines "$SLURM_NNODES" --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
    --machine_rank "$SLURM_NODEID" --main_process_ip "$FIRST_NODE" \
    -m clip_distill run "$@"' launch "$@"
