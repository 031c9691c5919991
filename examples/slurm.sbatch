#!/bin/bash
# sbatch examples/slurm.sbatch [FLAGS OF TRAIN ...]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

# SLURM signals the tasks three minutes before the limit. They save, and exit with 128 + SIGUSR1.
status=0
srun --kill-on-bad-exit dali-imagenet train -c "runs/$SLURM_JOB_ID" --global-batch-size 1024 "$@" || status=$?
if [ "$status" -eq $((128 + $(kill -l USR1))) ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
