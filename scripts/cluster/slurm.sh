#!/bin/bash
# One run on SLURM, from an environment that has Tapefleet and that every node can see:
#
#     sbatch scripts/cluster/slurm.sh job.py --set lr=0.01
#
# The arguments are those of `tapefleet train`. The run directory is runs/slurm-JOB_ID, unless they
# give a --run-dir. Two to three minutes before its time limit, the job saves, requeues itself and
# continues. After a cancellation or a crash, submitting the same command again continues the run.
# Ray ends with the job's steps, so other jobs on a node are safe.
#SBATCH --job-name=tapefleet
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

is_warned=false
trap 'is_warned=true' USR1
trap 'trap "" USR1; kill $(jobs -p) 2>/dev/null || true; wait' EXIT

run_dir= previous=
for argument; do
    [[ $previous != --run-dir ]] || run_dir=$argument
    [[ $argument != --run-dir=* ]] || run_dir=${argument#*=}
    previous=$argument
done

# A hash of the arguments, the array index and the code beside the job file.
command_hash() {
    {
        printf '%s\0' "$@" "${SLURM_ARRAY_TASK_ID:-}"
        for argument; do
            [[ $argument != *.py || ! -f $argument ]] || cat "$(dirname "$argument")"/*.py
        done
    } | sha256sum | cut -c -16
}

is_queued() {
    [[ $(squeue --noheader --jobs="$1" --states=PENDING,RUNNING,SUSPENDED 2>/dev/null) ]]
}

# A file that names the last job of this command, while its run is unfinished.
unfinished=
if [[ -z $run_dir ]]; then
    run_dir=runs/slurm-$SLURM_JOB_ID
    unfinished=runs/.slurm-$(command_hash "$@")
    earlier=$(cat "$unfinished" 2>/dev/null) || true
    if [[ ! -e $run_dir && -d runs/slurm-$earlier ]] && ! is_queued "$earlier"; then
        echo "Continuing the run of job $earlier. To start afresh, give a new --run-dir." >&2
        ln -s "$(basename "$(readlink -f "runs/slurm-$earlier")")" "$run_dir"
    fi
    mkdir -p "$run_dir"
    echo "$SLURM_JOB_ID" >"$unfinished"
fi

workers=$((SLURM_JOB_NUM_NODES * SLURM_CPUS_PER_TASK))
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 10000))
address=${nodes[0]}:$port

# In the environment, which srun hands on: any user can read a command line.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

start() {
    srun --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" --nodelist="$1" \
        ray start --block --num-cpus="$SLURM_CPUS_PER_TASK" --min-worker-port=0 \
        --max-worker-port=0 --dashboard-agent-listen-port=0 "${@:2}" &
}

# It gives up as soon as one of the nodes' Rays has ended. Ray would try to reach it for minutes.
wait_for_nodes() {
    local deadline=$((SECONDS + 600))
    while ((SECONDS < deadline && $(jobs -pr | wc -l) == $1)); do
        if timeout -k 5 60 python -c 'import ray, sys
ray.init(sys.argv[1])
sys.exit(sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]))' "$address" "$1" 2>/dev/null
        then return; fi
        sleep 2
    done
    echo "Ray did not come up on $1 node(s) at $address." >&2
    exit 1
}

step() {
    python -c 'import json, sys; print(json.load(open(sys.argv[1]))["step"])' \
        "$run_dir/status.json" 2>/dev/null || echo 0
}

start "${nodes[0]}" --head --port="$port" --include-dashboard=false \
    --temp-dir="/tmp/ray-$SLURM_JOB_ID"
wait_for_nodes 1
for node in "${nodes[@]:1}"; do start "$node" --address="$address"; done
wait_for_nodes "${#nodes[@]}"

first_step=$(step)
has_advanced() { (($(step) > first_step)); }

# SLURM runs this script on the first node, which is the head. If a flag is repeated, the last wins.
tapefleet train --address "$address" --workers "1:$workers" --run-dir "$run_dir" --resume \
    --no-progress "$@" &
driver=$!

# Only the driver is signalled, as the servers must live until it has saved. It must have taken a
# step, or a time limit that is too short would requeue the job for ever.
while kill -0 "$driver" 2>/dev/null; do
    if $is_warned && has_advanced; then
        kill -TERM "$driver" || true
        break
    fi
    sleep 1
done
status=0
wait "$driver" || status=$?

if $is_warned && ((status == 128 + 15)); then
    scontrol requeue "$SLURM_JOB_ID"
elif ((status == 0)) || { ((status < 128)) && ! has_advanced; }; then # finished, or refused
    [[ -z $unfinished ]] || rm -f "$unfinished"
fi
exit "$status"
