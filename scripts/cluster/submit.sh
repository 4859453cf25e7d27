#!/bin/sh
# Train on a cluster that this machine is no part of. The current folder is uploaded.
#
#     export RAY_API_SERVER_ADDRESS=http://127.0.0.1:8265  # as `ray dashboard CLUSTER.yaml` forwards it
#     scripts/cluster/submit.sh job.py --workers 2:8 --run-dir /home/ubuntu/runs/first
#
# The run directory is on the head. Give it an absolute path: Ray deletes the job's own folder.
# Before Ray 2.61, a cluster with a token needs RAY_AUTH_MODE=token here.
set -eu

# A shell on the head reads the command, and old versions of Ray quote only words that have a space.
command='exec python -m workers train'
for argument; do
    command="$command '$(printf %s "$argument" | sed "s/'/'\\\\''/g")'"
done
exec ray job submit --working-dir . -- sh -c "$command --no-progress"
