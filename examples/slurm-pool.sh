#!/bin/bash
# A Mooncake pool with one server on each node: starts it, runs a benchmark, reports on the pool and cleans up.
#
#     MODEL=Qwen/Qwen3-8B sbatch examples/slurm-pool.sh [OPTIONS OF kvrelay bench multiturn]
#
# Submit it from a folder that all nodes share, with kvrelay on the PATH. The nodes' names must resolve to addresses at
# which they reach each other.
#
#SBATCH --job-name=kvrelay-pool
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=01:00:00

set -euo pipefail

: "${MODEL:?set MODEL to a name on the Hugging Face hub, or a folder}"
: "${RUN_DIR:=$PWD/kvrelay-$SLURM_JOB_ID}"
: "${SEGMENT_SIZE:=16GiB}" # the memory that each server lends
: "${SERVE_OPTIONS:=}"     # more options for kvrelay serve, separated by spaces
: "${FIRST_PORT:=8000}" "${MASTER_PORT:=50051}" "${METRICS_PORT:=9004}"
: "${READY_TIMEOUT_S:=900}" "${STOP_TIMEOUT_S:=60}"
# The servers listen on the cluster's network. They and the benchmark read the key from here.
export KVRELAY_API_KEY=${KVRELAY_API_KEY:-$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')}

master="" servers=() urls=()

is_running() { kill -0 "$1" 2>/dev/null; }

fail() { # MESSAGE LOG
    tail -n 30 "$2" >&2
    echo "error: $1; its log is $2" >&2
    exit 1
}

wait_ready() { # NAME PID CHECK...
    local name=$1 pid=$2 deadline=$((SECONDS + READY_TIMEOUT_S))
    shift 2
    until "$@"; do
        is_running "$pid" || fail "$name exited" "$RUN_DIR/$name.log"
        ((SECONDS < deadline)) || fail "$name was not ready within $READY_TIMEOUT_S s" "$RUN_DIR/$name.log"
        sleep 1
    done
    echo "$name is ready"
}

wait_stopped() { # PID...
    local pid deadline=$((SECONDS + STOP_TIMEOUT_S))
    for pid; do
        while is_running "$pid" && ((SECONDS < deadline)); do sleep 0.2; done
        if is_running "$pid"; then kill -KILL "$pid" || true; fi
    done
}

stop_servers() {
    ((${#servers[@]})) || return 0
    # This reaches the steps and not this script. A SIGTERM to srun would kill a server before it had saved its pages.
    scancel --signal=TERM "$SLURM_JOB_ID" || true
    wait_stopped "${servers[@]}"
    servers=()
}

clean_up() {
    stop_servers
    if [[ $master ]] && kill "$master" 2>/dev/null; then wait_stopped "$master"; fi
}

trap clean_up EXIT
trap 'exit 143' TERM INT

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
read -ra serve_options <<<"$SERVE_OPTIONS"
mkdir -p "$RUN_DIR"
rm -f "$RUN_DIR/pool.json" # of a job that was requeued
cat >"$RUN_DIR/settings.yaml" <<EOF
shutdown_timeout: $((STOP_TIMEOUT_S / 2))
kv_connector_config:
  mooncake_store:
    run_dir: '${RUN_DIR//\'/\'\'}'
EOF

# Slurm runs this script on the first node. The master's HTTP port stays on its loopback, where the report finds it.
kvrelay mooncake-master --host "${nodes[0]}" --rpc-port "$MASTER_PORT" --metrics-port "$METRICS_PORT" \
    --pool-file "$RUN_DIR/pool.json" --run-dir "$RUN_DIR" &>"$RUN_DIR/master.log" &
master=$!
wait_ready master "$master" test -e "$RUN_DIR/pool.json"

for i in "${!nodes[@]}"; do
    srun --nodes=1 --ntasks=1 --nodelist="${nodes[i]}" --cpu-bind=none \
        kvrelay serve "$MODEL" --host "${nodes[i]}" --port $((FIRST_PORT + i)) --config "$RUN_DIR/settings.yaml" \
        --pool "file://$RUN_DIR/pool.json" --segment-size "$SEGMENT_SIZE" "${serve_options[@]}" \
        &>"$RUN_DIR/server-$i.log" &
    servers+=($!)
    urls+=("http://${nodes[i]}:$((FIRST_PORT + i))")
done
for i in "${!nodes[@]}"; do
    wait_ready "server-$i" "${servers[i]}" curl --silent --fail --noproxy '*' --max-time 5 -o /dev/null "${urls[i]}/health"
done

kvrelay bench multiturn "${urls[@]/#/--server=}" --json "$RUN_DIR/bench.json" "$@"

stop_servers # first, so that their records are final
kvrelay mooncake-pool-report --run-dir "$RUN_DIR" | tee "$RUN_DIR/pool-report.txt"
