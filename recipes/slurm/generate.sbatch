#!/bin/bash
# Generates a head's training text with a job array. The tasks divide the rows among them, however many of them run.
# Hardware: one GPU per task, with the output folder on a shared file system.
# Command:  sbatch recipes/slurm/generate.sbatch RECIPE --data PROMPTS --output TEXT
#
# The arguments are those of train-head, which must be on the PATH when you submit. Options of sbatch that stand before
# the script's name replace those below, such as --array=0-31, --partition=NAME, or --gres=none for CPUs.
#
#SBATCH --job-name=drafthead-generate
#SBATCH --array=0-7
#SBATCH --ntasks=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=%x-%A-%a.log
set -u

# bash runs a trap only between commands or in `wait`, so the step runs in the background.
warned=0 step=
trap 'warned=1; kill -USR1 "$step" 2>/dev/null' USR1
trap : TERM # Slurm sends this to the step as well, which must be given the time to stop.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" train-head --generate-only "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?

# Requeue a task that a signal has stopped, unless it was cancelled or Slurm has already requeued it.
task=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
task=${task:-$SLURM_JOB_ID}
if ((status == 130 || (status && warned))) && [[ $(squeue --noheader --jobs="$task" --format=%T) == RUNNING ]]; then
  echo "Requeueing task $task."
  scontrol requeue "$task"
fi
exit "$status"
