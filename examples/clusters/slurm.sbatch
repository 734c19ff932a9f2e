#!/bin/bash
#SBATCH --job-name=raytuner
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=02:00:00
#
# sbatch slurm.sbatch job.yaml
# raytuner starts its own Ray on the allocation, and tunes on all of it.
# The results go to raytuner-results/ in the folder that you submit from; submit again to resume.
exec raytuner run "$@"
