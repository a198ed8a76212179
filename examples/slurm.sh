#!/bin/bash
# One shard of a sweep for each task of a Slurm array. No server is needed.
#
#   sbatch --array=1-8 examples/slurm.sh 8 rope-full    # the number of shards, then the arguments of `fusetune run`
#   fusetune import fusetune-*-of-8.db                  # when they have all ended
#   fusetune export -o configs.json
#
# A task that is pre-empted or runs out of time resumes when it runs again: sbatch --array=3 examples/slurm.sh 8 rope-full

#SBATCH --job-name=fusetune
#SBATCH --gpus=1
#SBATCH --cpus-per-task=8
#SBATCH --time=01:00:00
#SBATCH --requeue

set -euo pipefail

shards=${1:?give the number of shards, then the arguments of fusetune run}
shift
unset FUSETUNE_DB # so that each shard writes its own file
exec fusetune run --budget 55m --shard "${SLURM_ARRAY_TASK_ID:?submit this with sbatch --array}/$shards" "$@"
