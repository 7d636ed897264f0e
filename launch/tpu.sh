#!/usr/bin/env bash
# Starts a run on every worker of a Cloud TPU VM. It has not been run on a TPU.
#
#   TPU=name ZONE=zone launch/tpu.sh [--dry-run] RECIPE --workdir DIR ...
#
# Each worker needs jaxagents with its `tpu` extra on its PATH, and DIR is usually on gs://.
# On a new TPU, first run `jaxagents check --distributed --workdir DIR` on every worker.
# Output goes to ~/jaxagents.log on each. After a preemption, give the same command again.
set -euo pipefail
run=(gcloud)
if [[ ${1:-} == --dry-run ]]; then run=(printf '%s\n' gcloud); shift; fi
train="jaxagents train $(printf '%q ' "$@")--distributed"

"${run[@]}" compute tpus tpu-vm ssh "${TPU:?Set TPU to its name}" \
  --zone="${ZONE:?Set ZONE}" --worker=all \
  --command="nohup $train >>jaxagents.log 2>&1 </dev/null &"
