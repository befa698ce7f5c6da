#!/bin/bash
# A run that outlasts the queue's time limit, preemption and the loss of a node.
#
#     sbatch examples/slurm.sh examples/shakespeare.yaml trainer.run_dir=/shared/runs/first
#
# All nodes must see the run's folder. Each start resumes from its newest checkpoint.
#
#SBATCH --job-name=truestep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes before the limit, the ranks are told to finish their step and save.
#SBATCH --signal=USR1@300

# One task is one rank. A script of your own goes here just the same: srun python train.py
srun truestep train "$@"
code=$?

# Saved and stopped, by SIGUSR1 or by trainer.max_time. SIGTERM is left out: scancel sends it,
# and SLURM requeues a preempted job by itself.
if [[ $code -eq $((128 + $(kill -l USR1))) || $code -eq 75 ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
