#!/bin/bash
# Trains a head on several nodes. Before its time limit the job saves a checkpoint and requeues itself, and each time
# that it starts it goes on from the latest checkpoint, on however many nodes it then has.
# Hardware: 2 nodes of 8 GPUs, with the text and the output folder on a shared file system.
# Command:  sbatch recipes/slurm/train.sbatch RECIPE --data TEXT --output DIR train.batch_size=64
#
# The arguments are those of train-head, whose environment must be active when you submit. The batch is divided among
# all ranks, so keep train.batch_size a multiple of their number. Options of sbatch that stand before the script's name
# replace those below, such as --nodes=4 or --partition=NAME. For CPUs, give --gres=none and set RANKS_PER_NODE.
#
#SBATCH --job-name=drafthead-train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=%x-%j.log
set -u

export MASTER_ADDR=${MASTER_ADDR:-$(hostname)} # This script runs on the job's first node.
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280 # Otherwise torchrun kills ranks that take over 30 seconds to save.

# torchrun's exit status does not tell a signal from a failure, so each node reports one of these. When a node fails,
# srun signals the others, and then returns the highest status. FAILED must therefore be the higher one.
export STOPPED=75 FAILED=99

run_node() {
  outcome=$FAILED
  trap 'outcome=$STOPPED' USR1 TERM
  torchrun --nnodes="$SLURM_JOB_NUM_NODES" --node-rank="$SLURM_NODEID" \
    --nproc-per-node="${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}" \
    --master-addr="$MASTER_ADDR" --master-port="$MASTER_PORT" \
    --signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
    -m drafthead.train --resume "$@" || exit "$outcome"
}

# bash runs a trap only between commands or in `wait`, so the step runs in the background.
warned=0 step=
trap 'warned=1; kill -USR1 "$step" 2>/dev/null' USR1
trap : TERM # Slurm sends this to the ranks as well, which must be given the time to save.
srun --kill-on-bad-exit=1 --wait=0 --cpu-bind=none bash -c "$(declare -f run_node); run_node \"\$@\"" bash "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?

# Requeue a job that a signal has stopped, unless it was cancelled or Slurm has already requeued it.
state=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T)
if ((status == STOPPED || (status && warned))) && [[ $state == RUNNING ]]; then
  echo "Requeueing job $SLURM_JOB_ID."
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
