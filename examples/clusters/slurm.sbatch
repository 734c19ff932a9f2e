#!/bin/bash
#SBATCH --job-name=raytuner
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=02:00:00
#
# sbatch slurm.sbatch job.yaml
# Starts Ray on the allocation and tunes on all of it. It has not been run under Slurm.
# The results go to raytuner-results/ in the folder that you submit from; submit again to resume.
set -euo pipefail

gpus_per_node=8
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export RAY_ADDRESS="$head:6379"
# Every node inherits the token. Without the niceness, Ray would run the trainer at nice 15.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_worker_niceness=0
# Ray would otherwise kill raytuner's agent when the trainer fills the host's memory.
export RAY_memory_monitor_refresh_ms=0

srun --nodes=1 --ntasks=1 --nodelist="$head" \
    ray start --head --port=6379 --num-gpus="$gpus_per_node" --include-dashboard=false --block &
for _ in $(seq 60); do
    ray health-check --address="$RAY_ADDRESS" 2>/dev/null && break
    sleep 2
done
if ((SLURM_JOB_NUM_NODES > 1)); then
    others=$((SLURM_JOB_NUM_NODES - 1))
    srun --nodes="$others" --ntasks="$others" --exclude="$head" \
        ray start --address="$RAY_ADDRESS" --num-gpus="$gpus_per_node" --block &
fi

# autoscaling makes raytuner wait for the nodes that are still joining. Slurm ends Ray with this script.
python -m raytuner.run "$1" --nodes "$SLURM_JOB_NUM_NODES" --gpus-per-node "$gpus_per_node" --set autoscaling=true
