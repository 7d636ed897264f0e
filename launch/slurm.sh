#!/usr/bin/env bash
# Submits a run with a process on each node. Near its time limit it saves and is requeued.
# It has not been run on a cluster.
#
#   [NODES=2] [GPUS=8] [TIME=12:00:00] launch/slurm.sh [--dry-run] RECIPE --workdir DIR ...
#
# On a new cluster, first run `srun jaxagents check --distributed --workdir DIR` in such a job.
# DIR is on gs:// or a file system that all nodes share. SBATCH_PARTITION and the like apply.
set -euo pipefail
submit=(sbatch)
if [[ ${1:-} == --dry-run ]]; then submit=(cat); shift; fi
gpus=${GPUS:-8}

"${submit[@]}" <<EOF
#!/usr/bin/env bash
#SBATCH --job-name=jaxagents
#SBATCH --nodes=${NODES:-2}
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=$gpus
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=${TIME:-12:00:00}
#SBATCH --signal=TERM@600
#SBATCH --requeue
#SBATCH --open-mode=append
# Left alone, JAX would give each Slurm task one GPU.
export JAX_LOCAL_DEVICE_IDS=$(seq -s, 0 $((gpus - 1)))
srun --cpus-per-task="\$SLURM_CPUS_ON_NODE" jaxagents train $(printf '%q ' "$@")--distributed
status=\$?
# 143 is an end by SIGTERM, after the save.
if [[ \$status == 143 ]]; then scontrol requeue "\$SLURM_JOB_ID"; fi
exit \$status
EOF
