#!/bin/sh
# Runs its arguments in a JobSet's pod, once starting would not waste one of the restarts.
set -eu

# JAX gives up on a host after five minutes, and a new node may take hours. A pod's name
# resolves once it has a node. The coordinator is JOB-0.SUBDOMAIN:PORT.
first=${JAX_COORDINATOR_ADDRESS%:*}
index=0
while [ "$index" -lt "$JAXAGENTS_PROCESSES" ]; do
  host=${first%%-0.*}-$index.${first#*.}
  echo "Waiting for $host" >&2
  until getent hosts "$host" >/dev/null; do sleep 5; done
  index=$((index + 1))
done

if [ "$JOBSET_RESTARTS" != 0 ]; then
  echo "Waiting for the lock of a killed trainer to run out" >&2
  sleep 125
fi
exec "$@"
